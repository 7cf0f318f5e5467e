"""The standard strategies, worked out for any tree from its shapes, names and axis roles."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxviz.placement import moments, patterns
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import Entries, Entry, LeafInfo, entry_of, trimmed, used_axes, ways
from jaxviz.planning.rules import annotated_axes, with_specs
from jaxviz.planning.weight_roles import Dimensions, Kind, Model, Weight, dimensions_of
from jaxviz.text import listed

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan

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


# Whether each shards weights over the data axes, and over the model axis.
PRESETS = {
    "data parallel": (False, False),
    "fsdp": (True, False),
    "tensor parallel": (False, True),
    "fsdp + tensor parallel": (True, True),
}

_LARGE_VECTOR = 2**16
_DEVICES_PER_HOST = 8
_NO_INPUT = (
    "No leaf is an input, so no batch is split. "
    "Pass a Step, or name the inputs, as in roles={'images': 'input'}."
)


class _Split:
    """A spec in the making. `missed` has each axis that did not divide the length meant for it."""

    def __init__(self, shape: tuple[int, ...], sizes: Mapping[str, int]) -> None:
        self.shape, self.sizes = shape, sizes
        self.axes: list[Axes] = [() for _ in shape]
        self.missed: list[tuple[str, int]] = []

    def put(self, axes: Axes, choices: Iterable[int | None], *, report: bool = True) -> None:
        """Put `axes` on the first dimension that they divide, or else each wherever it fits."""
        free = tuple(axis for axis in axes if axis not in used_axes(self.axes))
        dimensions = [d for d in choices if d is not None and d < len(self.shape)]
        for dimension in dimensions:
            if self.shape[dimension] % ways(self.axes[dimension] + free, self.sizes) == 0:
                self.axes[dimension] += free
                return
        if len(free) > 1:
            for axis in free:
                self.put((axis,), dimensions, report=report)
        elif dimensions and report:
            self.missed.append((free[0], self.shape[dimensions[0]]))

    @property
    def spec(self) -> Entries:
        return tuple(map(entry_of, self.axes)) if any(self.axes) else ()


def with_preset(plan: "Plan", name: str, placement: Placement) -> tuple["Plan", tuple[str, ...]]:
    """`plan` with the preset's rules in place of its own, and sentences on what is not split."""
    fsdp, tensor = PRESETS[_canonical(name)]
    sizes = plan.device_mesh.sizes
    duties = duties_of(plan.device_mesh, fsdp, tensor)
    model = Model(placement)

    @cache
    def choose(weight: Weight, info: LeafInfo, role: str) -> tuple[Entries, list[tuple[str, int]]]:
        split = _Split(info.shape, sizes)
        if role == INPUT:
            split.put(duties.batch, [0])
            split.put(duties.sequence, [1])
            return trimmed(split.spec), split.missed
        if weight.kind is not Kind.VECTOR or math.prod(info.shape) >= _LARGE_VECTOR:
            _split_weight(split, dimensions_of(weight, info.annotation, model), duties)
        return split.spec, split.missed

    owners = moments.owners(placement)
    weights = dict(zip(placement.paths, model.weights, strict=True))
    wanted = {}
    missed = defaultdict(list)
    for index, leaf in enumerate(placement):
        if not leaf.info.placeable:
            continue
        # A moment goes where its parameter does, whatever its own path suggests.
        owner = next((x for x in owners.get(leaf.path, ()) if x.shape == leaf.shape), leaf)
        wanted[index], misses = choose(weights[owner.path], owner.info, placement.roles[index])
        if not leaf.info.optimizer:
            for miss in misses:
                missed[miss].append(leaf.path)
    notes = [
        f"{axis!r} ({sizes[axis]:,} devices) does not divide {length:,}, "
        f"so it does not split {listed(patterns.labels(paths))}."
        for (axis, length), paths in missed.items()
    ]
    if not fsdp and not tensor and INPUT not in placement.roles:
        notes.append(_NO_INPUT)

    # Annotations must not leak into a preset, even where they would give the same specs.
    annotated = annotated_axes(placement)
    rules: dict[str, Entries] = {"*": ()} if annotated else {}
    start = plan.replace(rules=rules, logical_axes=logical_axes(duties, annotated))
    return with_specs(start, placement, wanted), tuple(notes)


def _split_weight(split: _Split, dimensions: Dimensions, duties: Duties) -> None:
    split.put(duties.experts, [dimensions.experts])
    split.put(duties.model, dimensions.tensor)
    if dimensions.batch is not None:  # A cache follows the batch.
        split.put(duties.batch, [dimensions.batch])
        return

    # A scan over sharded layers would gather them all at once, so that dimension comes last.
    def preference(dimension: int) -> tuple[bool, bool, int]:
        return dimension == dimensions.layers, bool(split.axes[dimension]), -split.shape[dimension]

    split.put(duties.weights, sorted(range(len(split.shape)), key=preference), report=False)


def _canonical(name: str) -> str:
    words = re.findall(r"[a-z]+", name.lower())
    short = {"dp": "data", "tp": "tensor"}
    key = [short.get(word, word) for word in words if word not in ("parallel", "and")]
    for known in PRESETS:
        if key == re.findall("data|fsdp|tensor", known):
            return known
    raise ValueError(f"There is no preset {name!r}. Choose from {', '.join(map(repr, PRESETS))}.")


def mesh_for(name: str, mesh: Any) -> Any:
    """`mesh` as it is given or, for a number of devices, the preset's usual mesh."""
    fsdp, tensor = PRESETS[_canonical(name)]
    if not isinstance(mesh, Integral):
        return mesh
    if fsdp and tensor:
        return balanced_mesh(int(mesh))
    return {"model" if tensor else "data": int(mesh)}


def balanced_mesh(devices: int) -> dict[str, int]:
    """Two axes, with the model axis the smaller and inside one host."""
    sizes = range(1, _DEVICES_PER_HOST + 1)
    model = max((n for n in sizes if devices % n == 0 and n * n <= devices), default=1)
    return {"data": devices // model, "model": model}
