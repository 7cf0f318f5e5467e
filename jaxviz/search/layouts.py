"""The plans that a search chooses among, and what each does to a step's arguments."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, PARAMETER
from jaxviz.placement.shapes import Shape
from jaxviz.placement.specs import axes_of, used_axes, ways
from jaxviz.planning import assignment
from jaxviz.planning.plan import Plan
from jaxviz.search.axes import Axes

_BOTH, _FSDP, _TENSOR = "fsdp + tensor parallel", "fsdp", "tensor parallel"


class Route(NamedTuple):
    """The axes that a weight is gathered along for use, and those along which it has copies."""

    gathered: tuple[str, ...]
    copied: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """A plan, with the figures that arithmetic needs. Bytes and elements are for one device.

    Attributes:
        remark: What tells it from another plan on the same mesh.
        batch_axes: The axes that do split the batch.
        weights: The elements of parameters that are held, by their route.
        tensor_share: The share of all parameters that the tensor axis splits.
    """

    plan: Plan
    axes: Axes
    remark: str
    argument_bytes: int
    batch_axes: tuple[str, ...]
    weights: Mapping[Route, int]
    tensor_share: float

    @property
    def shape(self) -> Shape:
        return self.plan.device_mesh.axis_sizes

    @property
    def is_gathered(self) -> bool:
        """Whether any weight is gathered for use, as under FSDP."""
        return any(route.gathered for route in self.weights)

    def ways(self, *axes: str) -> int:
        sizes = self.plan.device_mesh.sizes
        return math.prod(sizes.get(axis, 1) for axis in axes)


def has_experts(placement: Placement, axes: Axes) -> bool:
    """Whether the presets find a dimension of experts, which alone has that axis to itself."""
    plan = Plan.preset(_TENSOR, placement, dict.fromkeys(axes.names, 1))
    weights = [leaf for leaf in plan.preview(placement) if len(leaf.shape) > 2]
    return any(axes.expert in leaf.info.entries for leaf in weights)


def layouts_on(
    shapes: Iterable[Shape], placement: Placement, axes: Axes, *, is_constrained: bool
) -> Iterator[Layout]:
    """Each distinct plan on each shape. `is_constrained` if activations follow the plan."""
    for shape in shapes:
        mesh = dict(zip(axes.names, shape, strict=True))
        seen = set()
        for remark, plan in _plans(mesh, placement, axes, is_constrained):
            preview = assignment.preview(plan, placement)
            if any(info.status == "invalid" for info in preview.alike):
                continue
            splits = tuple((x.info.shard_shape, x.info.replica_axes) for x in preview)
            if splits not in seen:
                seen.add(splits)
                yield _measured(plan, preview, placement.roles, axes, remark)


def _plans(
    mesh: dict[str, int], placement: Placement, axes: Axes, is_constrained: bool
) -> Iterator[tuple[str, Plan]]:
    sharded = ""  # With both axes, the shape says how far the weights are sharded.
    if not (axes.data and axes.fsdp):
        sharded = "with FSDP"
        yield "no FSDP", Plan.preset(_TENSOR, placement, mesh)
    if mesh[axes.tensor] == 1 and not is_constrained:
        # XLA then places the activations, and goes by which side of a weight is split.
        yield sharded, Plan.preset(_FSDP, placement, mesh)
        sharded = "FSDP along the width"
    yield sharded, Plan.preset(_BOTH, placement, mesh)
    own = {axis for info in placement.alike for axis in used_axes(info.annotation or ())}
    if own and own <= mesh.keys():
        yield "its own specs", Plan(mesh)


def _measured(
    plan: Plan, preview: Placement, roles: tuple[str, ...], axes: Axes, remark: str
) -> Layout:
    sizes = plan.device_mesh.sizes
    counts = Counter(zip((leaf.info for leaf in preview), roles, strict=True))
    inputs = [info for info, role in counts if role == INPUT and info.shape]
    batch: tuple[str, ...] = ()
    if inputs:
        batch = axes_of(max(inputs, key=lambda info: info.nbytes).entries[0])
    batch = tuple(axis for axis in batch if sizes[axis] > 1)
    weights: Counter[Route] = Counter()
    total = split = 0
    for (info, role), number in counts.items():
        if role != PARAMETER or not info.holder:
            continue
        used = used_axes(info.entries)
        kept = [axes.tensor, *([axes.expert] if axes.expert in info.entries else [])]
        gathered = tuple(a for a in sizes if a in used and a not in kept and sizes[a] > 1)
        copied = tuple(axis for axis in batch if axis not in used)
        weights[Route(gathered, copied)] += number * math.prod(info.shard_shape)
        elements = number * math.prod(info.shard_shape) * ways(tuple(used), sizes)
        total += elements
        split += elements if axes.tensor in used else 0
    held = sum(number * info.device_bytes for (info, _), number in counts.items())
    return Layout(plan, axes, remark, held, batch, weights, split / (total or 1))
