"""The standard strategies, worked out for any tree from its shapes and names."""

import math
import re
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import Entries, entry_of, ways
from jaxviz.planning.compression import with_specs

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


# Whether each shards weights over the data axes, and over the model axis.
PRESETS = {
    "data parallel": (False, False),
    "fsdp": (True, False),
    "tensor parallel": (False, True),
    "fsdp + tensor parallel": (True, True),
}

_MODEL_AXES = ("model", "tensor", "tp", "mp")
_LARGE_VECTOR = 2**16
_DEVICES_PER_HOST = 8
# The second matrix of a Megatron pair is split on its input, the first on its output.
_SECOND_OF_PAIR = re.compile(r"o|wo|out|output|down|fc2|w2|proj|(o|out|output|down|c)_proj|out_lin")
_FIRST_OF_PAIR = re.compile(r"w?(q|k|v|qkv|query|key|value|up|gate|fc1|c_attn|c_fc)(_proj|_lin)?")
# BERT, GPT-NeoX, Falcon and Phi call a block's last matrix "dense".
_CLOSING_DENSE = re.compile(r"(\A|[/.])(output|(self_)?(attn|attention))[/.]dense[/.]weight\Z")
_WIDENING = (("c_attn", "weight"), ("c_fc", "weight"))
_CONV1D = (*_WIDENING, ("q_attn", "weight"), ("c_proj", "weight"))


def with_preset(plan: "Plan", name: str, placement: Placement) -> "Plan":
    """`plan` with the preset's rules in place of its own."""
    fsdp, tensor = PRESETS[_canonical(name)]
    chosen = plan.device_mesh
    data_axes, model_axis = _axis_duties(chosen, fsdp, tensor)

    @cache
    def spec(shape: tuple[int, ...], names: tuple[str, ...]) -> Entries:
        is_vector = len(shape) < 2 or names[-1] in ("bias", "scale")  # Stacked, or per head.
        if is_vector and math.prod(shape) < _LARGE_VECTOR:
            return ()
        axes: list[tuple[str, ...]] = [() for _ in shape]
        by_size = sorted(range(len(shape)), key=lambda dimension: -shape[dimension])

        def put(new: tuple[str, ...], dimensions: list[int]) -> bool:
            for d in dimensions:
                if shape[d] % ways(axes[d] + new, chosen.sizes) == 0:
                    axes[d] += new
                    return True
            return False

        if model_axis and not is_vector:
            put((model_axis,), _tensor_dimensions(shape, names))
        free_first = sorted(by_size, key=lambda dimension: bool(axes[dimension]))
        if not put(data_axes, free_first):
            for axis in data_axes:
                put((axis,), free_first)
        return tuple(map(entry_of, axes)) if any(axes) else ()

    wanted = {
        index: spec(leaf.shape, names)
        for index, (leaf, names) in enumerate(zip(placement, _last_names(placement), strict=True))
        if leaf.info.placeable
    }
    batch_axes = tuple(axis for axis in chosen.axis_names if axis != _model_axis(chosen, tensor))
    for index in wanted:
        leaf = placement.leaves[index]
        if placement.roles[index] == INPUT:  # Split by example.
            divides = leaf.shape and leaf.shape[0] % ways(batch_axes, chosen.sizes) == 0
            wanted[index] = (entry_of(batch_axes),) if divides and batch_axes else ()
    # Annotations must not leak into a preset, even where they would give the same specs.
    annotated = any(leaf.info.annotation for leaf in placement.leaves)
    return with_specs(plan.replace(rules={"*": ()} if annotated else {}), placement, wanted)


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


def _axis_duties(mesh: DeviceMesh, fsdp: bool, tensor: bool) -> tuple[tuple[str, ...], str | None]:
    names = mesh.axis_names
    if fsdp and tensor and len(names) < 2:
        raise ValueError("FSDP + tensor parallel needs two mesh axes. Add one, or give a count.")
    model = _model_axis(mesh, tensor)
    others = tuple(axis for axis in names if axis != model) or names
    data = tuple(axis for axis in others if axis.lower() == "fsdp") or others
    return (data if fsdp else ()), (model if tensor else None)


def _model_axis(mesh: DeviceMesh, tensor: bool) -> str | None:
    names = mesh.axis_names
    named = next((axis for axis in names if axis.lower() in _MODEL_AXES), None)
    if tensor and named is None:
        return next((axis for axis in reversed(names) if axis.lower() != "fsdp"), names[-1])
    return named


def _last_names(placement: Placement) -> list[tuple[str, ...]]:
    """Each leaf's module and parameter, renamed where the names would mislead."""
    paths = (_CLOSING_DENSE.sub("/output/weight", path.lower()) for path in placement.paths)
    names = [tuple(re.split(r"[/.]", path)[-2:]) for path in paths]
    # GPT-2's Conv1D stores (in, out), like a kernel. nanoGPT and StarCoder store (out, in) under
    # the same names, so the matrices that are known to widen decide.
    shapes = (x.shape for x, name in zip(placement, names, strict=True) if name in _WIDENING)
    if any(len(shape) > 1 and shape[-2] < shape[-1] for shape in shapes):
        return [(name[0], "kernel") if name in _CONV1D else name for name in names]
    return names


def _tensor_dimensions(shape: tuple[int, ...], names: tuple[str, ...]) -> list[int]:
    """The dimensions that the model axis could split, the best first."""
    inputs, outputs = len(shape) - 2, len(shape) - 1
    if names[-1] == "weight":
        # Equinox and PyTorch store (out, in), with smaller layer or window dimensions around.
        outputs, inputs = sorted(sorted(range(len(shape)), key=lambda d: -shape[d])[:2])
    elif len(shape) >= 3 and names[0] in ("query", "key", "value", "out"):
        # Flax's attention keeps heads apart: (..., in, heads, head) and (..., heads, head, out).
        if names[0] != "out" and shape[-3] > shape[-2]:
            return [inputs, inputs - 1]
        if names[0] == "out" and shape[-2] < shape[-1]:
            return [inputs - 1, outputs]
    if any(map(_SECOND_OF_PAIR.fullmatch, names)):
        return [inputs, outputs]
    if any(map(_FIRST_OF_PAIR.fullmatch, names)):
        return [outputs, inputs]
    return sorted([outputs, inputs], key=lambda dimension: -shape[dimension])
