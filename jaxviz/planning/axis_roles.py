"""What each mesh axis is for, going by its name: data, FSDP, tensor, expert or sequence.

`role_of` is the one classifier. Presets and searches differ only in what they make of a role that
no axis is named for: a preset must use the mesh that it is given, while a search may add an axis.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entry, entry_of

AxisNames = tuple[str, ...]

DATA, FSDP, TENSOR, EXPERT, SEQUENCE = "data", "fsdp", "tensor", "expert", "sequence"
_ROLE_BY_NAME = {
    **dict.fromkeys(("data", "dp", "batch", "replica"), DATA),
    "fsdp": FSDP,
    **dict.fromkeys(("model", "tensor", "tp", "mp"), TENSOR),
    **dict.fromkeys(("expert", "experts", "ep"), EXPERT),
    **dict.fromkeys(("sequence", "seq", "context", "cp", "sp"), SEQUENCE),
}
# A mesh with more axes than this, such as MaxText's, lists every axis that a job might use.
_FEW_AXES = 4

# The logical names of dimensions, by field of `AxisRoles`. MaxText puts "activation_" before its.
_LOGICAL_NAMES = {
    "experts": "expert exp",
    "batch": "batch",
    "tensor": "heads kv_heads joined_kv mlp vocab",
    "sequence": "length sequence seq",
    "fsdp": "embed",
}
_MAXTEXT_NAMES = {
    "experts": "exp",
    "batch": "batch",
    "tensor": "heads kv_heads mlp vocab",
    "sequence": "length",
}
# These would crowd every plan, so only a model with MaxText's annotations gets them.
_MAXTEXT_ANNOTATIONS = {"norm", "q_heads", "kv_head_dim", "embed_vocab"}
_RARE_MAXTEXT_NAMES = {
    "batch": "batch_attn batch_moe kv_batch embed_and_logits_batch",
    "tensor": "mlp_moe",
    "sequence": "length_attn length_moe norm_length q_length",
}


def role_of(axis: str) -> str | None:
    """The role that an axis's name states, or None for a name such as "x"."""
    name = axis.lower()
    if name.startswith("fsdp"):  # Such as MaxText's fsdp_transpose.
        return FSDP
    return _ROLE_BY_NAME.get(name)


class AxisRoles(NamedTuple):
    """The axes that split each thing under a preset. One axis can have several roles."""

    batch: AxisNames
    sequence: AxisNames
    fsdp: AxisNames
    tensor: AxisNames
    experts: AxisNames


def preset_roles(mesh: DeviceMesh, fsdp: bool, tensor: bool) -> AxisRoles:
    """The roles of a mesh's axes under a preset that has FSDP, tensor parallelism, both or none."""
    names = mesh.axis_names
    if fsdp and tensor and len(names) < 2:
        raise ValueError("FSDP + tensor parallel needs two mesh axes. Add one, or give a count.")
    if len(names) > _FEW_AXES:
        in_use = tuple(x for x in names if mesh.sizes[x] > 1 or x.lower() in _ROLE_BY_NAME)
        names = in_use or names

    def largest(role: str) -> AxisNames:
        named = [axis for axis in names if role_of(axis) == role]
        return (max(named, key=mesh.sizes.__getitem__),) if named else ()

    tensor_axes, expert_axes, sequence_axes = largest(TENSOR), largest(EXPERT), largest(SEQUENCE)
    if tensor and not tensor_axes:  # The last axis has the nearest devices.
        choices = tuple(axis for axis in names if role_of(axis) != FSDP) or names
        tensor_axes = choices[-1:]
    others = tuple(axis for axis in names if axis not in tensor_axes)
    fsdp_axes = tuple(axis for axis in others if role_of(axis) == FSDP)
    if fsdp_axes:
        fsdp_axes += tuple(axis for axis in expert_axes if axis in others)
    else:
        fsdp_axes = others or names
    return AxisRoles(
        batch=tuple(axis for axis in others if axis not in sequence_axes),
        sequence=tuple(axis for axis in sequence_axes if axis in others),
        fsdp=fsdp_axes if fsdp else (),
        tensor=tensor_axes if tensor else (),
        experts=expert_axes if fsdp or tensor else (),
    )


def logical_axes(roles: AxisRoles, annotated: Collection[str]) -> list[tuple[str, Entry]]:
    """Mesh axes for the usual logical names, in a model whose weights have `annotated`.

    The first pair whose axes are free wins. So `embed` stays whole in a value that has a batch.
    """
    is_maxtext = not _MAXTEXT_ANNOTATIONS.isdisjoint(annotated)
    pairs = []
    for role, usual in _LOGICAL_NAMES.items():
        maxtext = _MAXTEXT_NAMES.get(role, "").split()
        if is_maxtext:
            maxtext += _RARE_MAXTEXT_NAMES.get(role, "").split()
        names = [*usual.split(), *(f"activation_{name}" for name in maxtext)]
        choices = [getattr(roles, role)]
        if role in ("batch", "fsdp"):  # Beside a dimension of experts, these get the other axes.
            choices.append(tuple(axis for axis in choices[0] if axis not in roles.experts))
        for axes in dict.fromkeys(choices):
            if axes:
                pairs += [(name, entry_of(axes)) for name in names]
    return pairs


class SearchAxes(NamedTuple):
    """The axis that a search has for each role, or "" for none. `idle` axes have no role."""

    data: str = DATA
    fsdp: str = FSDP
    expert: str = EXPERT
    tensor: str = TENSOR
    idle: AxisNames = ()

    @property
    def names(self) -> AxisNames:
        """In the mesh's order. The last axis talks most, so its devices are neighbours."""
        return tuple(filter(None, (*self.idle, self.data, self.fsdp, self.expert, self.tensor)))


def search_axes(named: Sequence[str], may_add: bool = True) -> SearchAxes:
    """Give each axis that a step names a role, and if `may_add`, add one for each role left.

    A step that holds its batch to one axis would repeat its work along a second one. So it gets
    no second one, and its weights are sharded over the first or not at all.
    """

    def first(role: str) -> str:
        return next((axis for axis in named if role_of(axis) == role), "")

    data, fsdp, expert, tensor = first(DATA), first(FSDP), first(EXPERT), first(TENSOR)
    unknown = [x for x in named if x not in (data, fsdp, expert, tensor) and role_of(x) != SEQUENCE]
    if unknown and not (data or fsdp):
        data = unknown.pop(0)
    if len(unknown) == 1 and not tensor:
        tensor = unknown[0]
    idle = tuple(axis for axis in named if axis not in (data, fsdp, expert, tensor))
    if not may_add:
        return SearchAxes(data, fsdp, expert, tensor, idle)
    if not (data or fsdp):
        data, fsdp = DATA, FSDP
    return SearchAxes(data, fsdp, expert or EXPERT, tensor or TENSOR, idle)
