"""What each axis of a mesh is for under a preset, going by its name."""

from collections.abc import Collection
from typing import NamedTuple

from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entry, entry_of

Axes = tuple[str, ...]

MODEL = ("model", "tensor", "tp", "mp")
EXPERT = ("expert", "experts", "ep")
SEQUENCE = ("sequence", "seq", "context", "cp", "sp")
_USUAL = ("data", "fsdp", *MODEL, *EXPERT, *SEQUENCE)
_FEW_AXES = 4

# The logical names of dimensions, by duty. MaxText puts "activation_" before its own.
_NAMES = {
    "experts": "expert exp",
    "batch": "batch",
    "model": "heads kv_heads joined_kv mlp vocab",
    "sequence": "length sequence seq",
    "weights": "embed",
}
_MAXTEXT_NAMES = {
    "experts": "exp",
    "batch": "batch",
    "model": "heads kv_heads mlp vocab",
    "sequence": "length",
}
# These would crowd every plan, so only a model with MaxText's annotations gets them.
_MAXTEXT_ANNOTATIONS = {"norm", "q_heads", "kv_head_dim", "embed_vocab"}
_RARE_MAXTEXT_NAMES = {
    "batch": "batch_attn batch_moe kv_batch embed_and_logits_batch",
    "model": "mlp_moe",
    "sequence": "length_attn length_moe norm_length q_length",
}


class Duties(NamedTuple):
    """The axes that split each thing. `weights` are those of FSDP."""

    batch: Axes
    sequence: Axes
    weights: Axes
    model: Axes
    experts: Axes


def duties_of(mesh: DeviceMesh, fsdp: bool, tensor: bool) -> Duties:
    names = mesh.axis_names
    if fsdp and tensor and len(names) < 2:
        raise ValueError("FSDP + tensor parallel needs two mesh axes. Add one, or give a count.")
    if len(names) > _FEW_AXES:  # Such meshes list every axis that a job might use.
        names = tuple(x for x in names if mesh.sizes[x] > 1 or x.lower() in _USUAL) or names

    def called(choices: Axes) -> Axes:
        found = [axis for axis in names if axis.lower() in choices]
        return (max(found, key=mesh.sizes.__getitem__),) if found else ()

    model, experts, sequence = called(MODEL), called(EXPERT), called(SEQUENCE)
    if tensor and not model:
        model = (tuple(axis for axis in names if axis.lower() != "fsdp") or names)[-1:]
    others = tuple(axis for axis in names if axis not in model)
    weights = others or names
    if named := tuple(axis for axis in others if axis.lower().startswith("fsdp")):
        weights = named + tuple(axis for axis in experts if axis in others)
    return Duties(
        batch=tuple(axis for axis in others if axis not in sequence),
        sequence=tuple(axis for axis in sequence if axis in others),
        weights=weights if fsdp else (),
        model=model if tensor else (),
        experts=experts if fsdp or tensor else (),
    )


def logical_axes(duties: Duties, annotated: Collection[str]) -> list[tuple[str, Entry]]:
    """Mesh axes for the usual logical names, in a model whose weights have `annotated`.

    The first pair whose axes are free wins. So `embed` stays whole in a value that has a batch.
    """
    pairs = []
    for duty, usual in _NAMES.items():
        maxtext = _MAXTEXT_NAMES.get(duty, "").split()
        if not _MAXTEXT_ANNOTATIONS.isdisjoint(annotated):
            maxtext += _RARE_MAXTEXT_NAMES.get(duty, "").split()
        names = [*usual.split(), *(f"activation_{name}" for name in maxtext)]
        choices = [getattr(duties, duty)]
        if duty in ("batch", "weights"):  # Beside a dimension of experts, these get the other axes.
            choices.append(tuple(axis for axis in choices[0] if axis not in duties.experts))
        for axes in filter(None, dict.fromkeys(choices)):
            pairs += [(name, entry_of(axes)) for name in names]
    return pairs
