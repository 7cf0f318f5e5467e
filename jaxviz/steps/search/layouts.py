"""What there is to choose among: the shapes of a mesh, the plans on each, and the trials of each.

A `Layout` is a plan on one shape. A `Trial` is a layout with one of the step's own variants.
"""

import itertools
import math
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from jaxviz import limits
from jaxviz.checks.axis_types import needs_explicit
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh, Shape, factorings
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, PARAMETER
from jaxviz.placement.specs import axes_of, used_axes, ways
from jaxviz.planning import assignment, rules
from jaxviz.planning.axis_roles import SearchAxes
from jaxviz.planning.plan import Plan
from jaxviz.steps import arguments, stopping
from jaxviz.steps.dump import CPU
from jaxviz.steps.lowering import lower
from jaxviz.steps.step import AnyStep
from jaxviz.steps.workload import Variant
from jaxviz.text import closest

_MANY_AXES = 8  # Chosen. With more, sweeping them all gives too many shapes.
_UNNAMED = "unnamed axis"
# How JAX, and a look-up in `mesh.shape`, say that the mesh lacks an axis.
_MISSING = re.compile(r"(?:Resource axis|[Uu]nbound axis name): ([^\s.]+)|\A'(\w+)'\Z")
_BOTH, _FSDP, _TENSOR, _DATA = "fsdp + tensor parallel", "fsdp", "tensor parallel", "data parallel"
_OWN = "its own specs"


def as_devices(given: Any) -> int:
    if not isinstance(given, Integral) or given < 1:
        raise ValueError(f"devices is {given!r}. Give a whole number from 1, such as 512.")
    limits.require(int(given), limits.DEVICES, "devices", "Use a smaller mesh.")
    return int(given)


def as_fixed(given: Any, axes: Sequence[str], options: Sequence[str] = ()) -> dict[str, Any]:
    """The sizes that the user pinned. `options` are other names that may stand among them."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"fixed is {given!r}. Give sizes by axis, as in {{{axes[-1]!r}: 1}}.")
    fixed = dict(given or {})
    for name, size in fixed.items():
        if name in options:
            continue
        if name not in axes:
            known = [*axes, *options]
            guess = closest(str(name), known)
            hint = f"Did you mean {guess!r}?" if guess else f"Choose from {', '.join(known)}."
            raise ValueError(f"fixed names {name!r}, which is no axis of the mesh. {hint}")
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"fixed gives {name!r} the size {size!r}. Give a whole number from 1.")
        fixed[name] = int(size)
    return fixed


def swept_shapes(
    devices: int, sizes: Mapping[str, int], used: Collection[str], fixed: Mapping[str, int]
) -> list[tuple[int, ...]]:
    """A mesh of many axes lists all that a job might use. Those that this one does not stay 1."""
    free = [axis for axis in sizes if axis not in fixed]
    unused = []
    if len(free) > _MANY_AXES:
        unused = [axis for axis in free if sizes[axis] == 1 and axis not in used]
    if unused == free:  # One axis must take the devices.
        unused = free[1:]
    return pinned_shapes(devices, list(sizes), {**dict.fromkeys(unused, 1), **fixed})


def pinned_shapes(
    devices: int, axes: Sequence[str], fixed: Mapping[str, int]
) -> list[tuple[int, ...]]:
    """Every shape of these axes in which those of `fixed` have their sizes."""
    free, taken = [axis for axis in axes if axis not in fixed], math.prod(fixed.values())
    if devices % taken or (not free and taken != devices):
        raise ValueError(
            f"The fixed axes take {taken:,} devices together, which "
            f"{'does not divide' if free else 'is not'} {devices:,}. Change a size, or devices."
        )
    rests = list(itertools.islice(factorings(devices // taken, len(free)), limits.SWEPT_SHAPES + 1))
    fix = f"Use fewer axes, or pin some, as in fixed={{{axes[0]!r}: 1}}."
    limits.require(len(rests), limits.SWEPT_SHAPES, "or more shapes", fix)
    chosen = ({**fixed, **dict(zip(free, rest, strict=True))} for rest in rests)
    return [tuple(sizes[axis] for axis in axes) for sizes in chosen]


def axes_of_step(step: AnyStep, hardware: Hardware, stop: threading.Event | None) -> dict[str, str]:
    """The type of each axis of the step's own mesh or, if it has none, of each that its code names.

    To find those, it is traced with no axes, and given each name and type that JAX asks for.
    """
    if own := step.own_mesh:
        return dict(zip(own.axis_names, own.axis_types, strict=True))
    names: list[str] = []
    kind = "Auto"
    while step.may_name_axes:
        plan = Plan(dict.fromkeys(names or [_UNNAMED], 1), {"*": ()}, axis_types=kind)
        try:
            stopping.unless_stopped(partial(_lower, step, plan, hardware), stop)
        except stopping.Stopped:
            raise
        except Exception as error:  # Any other fault is raised when the step is compiled.
            found = _MISSING.search(str(error))
            if found and (name := found[1] or found[2]) not in names:
                names.append(name)
                continue
            if kind == "Auto" and needs_explicit(error):
                kind = "Explicit"
                continue
        break
    return dict.fromkeys(names, kind)


def _lower(step: AnyStep, plan: Plan, hardware: Hardware) -> None:
    built = step.on(plan.device_mesh, hardware)
    where = arguments.as_planned(built.arrays, plan)
    lower(built, where, hardware, CPU, hardware.platform == "gpu")


class WeightRoute(NamedTuple):
    """The axes that a weight is gathered along for use, and those along which it has copies."""

    gathered: tuple[str, ...]
    copied: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """A plan, with what the analytic estimate needs. Bytes and elements are for one device.

    Attributes:
        remark: What tells it from another plan on the same mesh.
        batch_axes: The axes that do split the batch.
        weights: The elements of parameters that are held, by their route.
        tensor_share: The share of all parameters that the tensor axis splits.
        is_constrained: Whether the step's activations follow the plan. If not, XLA places them.
    """

    plan: Plan
    axes: SearchAxes
    remark: str
    argument_bytes: int
    batch_axes: tuple[str, ...]
    weights: Mapping[WeightRoute, int]
    tensor_share: float
    is_constrained: bool

    @property
    def shape(self) -> Shape:
        return self.plan.device_mesh.axis_sizes

    @property
    def is_gathered(self) -> bool:
        """Whether any weight is gathered for use, as under FSDP."""
        return any(route.gathered for route in self.weights)

    @property
    def batch_ways(self) -> int:
        return self.ways(*self.batch_axes)

    @property
    def tensor_ways(self) -> int:
        return self.ways(self.axes.tensor)

    def ways(self, *axes: str) -> int:
        sizes = self.plan.device_mesh.sizes
        return math.prod(sizes.get(axis, 1) for axis in axes)


def has_experts(placement: Placement, axes: SearchAxes) -> bool:
    """Whether the presets find a dimension of experts, which alone has that axis to itself."""
    plan = Plan.preset(_TENSOR, placement, dict.fromkeys(axes.names, 1))
    weights = [leaf for leaf in plan.preview(placement) if len(leaf.shape) > 2]
    return any(axes.expert in leaf.info.entries for leaf in weights)


def layouts_on(
    meshes: Iterable[DeviceMesh], placement: Placement, axes: SearchAxes, *, is_constrained: bool
) -> Iterator[Layout]:
    """Each distinct plan on each mesh. `is_constrained` if activations follow the plan."""
    own = _own_plan(placement, axes)
    for mesh in meshes:
        plans = list(_presets(mesh, placement, axes, is_constrained))
        if own:
            # Of two that split alike the first is kept. Explicit code may accept only its own.
            position = 0 if "Explicit" in mesh.axis_types else len(plans)
            plans.insert(position, (_OWN, own.replace(mesh=mesh)))
        seen = set()
        for remark, plan in plans:
            preview = assignment.preview_of(plan, placement)
            if any(info.status == "invalid" for info in preview.alike):
                continue
            splits = tuple((x.info.shard_shape, x.info.replica_axes) for x in preview)
            if splits not in seen:
                seen.add(splits)
                yield _layout(plan, preview, placement.roles, axes, remark, is_constrained)


def _own_plan(placement: Placement, axes: SearchAxes) -> Plan | None:
    """The specs that the arguments have or are annotated with, if they use only these axes."""
    found = rules.main_mesh(placement)
    if found and set(found.axis_names) <= set(axes.names):
        plan = Plan.from_tree(placement)
        if any(used_axes(info.entries) for info in plan.preview(placement).alike):
            return plan
    annotated = rules.annotated_axes(placement)
    if annotated and set(annotated) <= set(axes.names):
        return Plan(dict.fromkeys(axes.names, 1))
    return None


def _presets(
    mesh: DeviceMesh, placement: Placement, axes: SearchAxes, is_constrained: bool
) -> Iterator[tuple[str, Plan]]:
    """The presets worth trying on one mesh, each after the remark that tells it from the others."""
    whole = f"weights replicated over {axes.fsdp}" if axes.fsdp else "no FSDP"
    if not axes.tensor:
        yield whole, Plan.preset(_DATA, placement, mesh)
        yield "with FSDP", Plan.preset(_FSDP, placement, mesh)
        return
    sharded = ""  # With both axes, the shape says how far the weights are sharded.
    if not (axes.data and axes.fsdp):
        sharded = "with FSDP"
        yield whole, Plan.preset(_TENSOR, placement, mesh)
    if mesh.sizes[axes.tensor] == 1 and not is_constrained:
        # XLA then places the activations, and goes by which side of a weight is split.
        yield sharded, Plan.preset(_FSDP, placement, mesh)
        sharded = "FSDP along the width"
    if len(mesh.axis_names) > 1:
        yield sharded, Plan.preset(_BOTH, placement, mesh)


def _layout(
    plan: Plan,
    preview: Placement,
    roles: tuple[str, ...],
    axes: SearchAxes,
    remark: str,
    is_constrained: bool,
) -> Layout:
    sizes = plan.device_mesh.sizes
    counts = Counter(zip((leaf.info for leaf in preview), roles, strict=True))
    inputs = [info for info, role in counts if role == INPUT and info.shape]
    batch: tuple[str, ...] = ()
    if inputs:
        batch = axes_of(max(inputs, key=lambda info: info.nbytes).entries[0])
    batch = tuple(axis for axis in batch if sizes[axis] > 1)
    weights: Counter[WeightRoute] = Counter()
    total = split = 0
    for (info, role), number in counts.items():
        if role != PARAMETER or not info.holder:
            continue
        used = used_axes(info.entries)
        kept = [axes.tensor]  # The axes along which it stays split while it is used.
        if axes.expert in info.entries:
            kept.append(axes.expert)
        gathered = tuple(a for a in sizes if a in used and a not in kept and sizes[a] > 1)
        copied = tuple(axis for axis in batch if axis not in used)
        weights[WeightRoute(gathered, copied)] += number * math.prod(info.shard_shape)
        elements = number * math.prod(info.shard_shape) * ways(tuple(used), sizes)
        total += elements
        split += elements if axes.tensor in used else 0
    held = sum(number * info.device_bytes for (info, _), number in counts.items())
    return Layout(plan, axes, remark, held, batch, weights, split / (total or 1), is_constrained)


@dataclass(frozen=True, eq=False)
class Trial:
    """All that a search chooses for one compile."""

    layout: Layout
    variant: Variant

    @property
    def plan(self) -> Plan:
        plan = self.layout.plan
        if not self.variant.is_sequence_parallel:
            return plan
        return plan.replace(logical_axes=[*plan.logical_axes, ("length", self.layout.axes.tensor)])

    @property
    def label(self) -> str:
        """All that was chosen but the mesh."""
        remark = "sequence parallel" if self.variant.is_sequence_parallel else self.layout.remark
        return ", ".join(filter(None, [self.variant.label, remark]))


def trials_of(step: AnyStep, layouts: Sequence[Layout], fixed: Collection[str]) -> list[Trial]:
    """Each variant of the step on each layout. Work repeats only if `fixed` leaves no other way."""
    trials = []
    for may_repeat_work in (False, True):
        for layout in layouts:
            batch_ways, tensor_ways = layout.batch_ways, layout.tensor_ways
            for variant in step.variants(batch_ways, tensor_ways, fixed, may_repeat_work):
                trials.append(Trial(layout, variant))
        if trials:
            break
    return trials


def distance(one: Trial, other: Trial) -> float:
    """How little the dry run of one says of the other. Doubling the tensor axis counts 1.

    The other weights are chosen, not fitted.
    """

    def doublings(axis: str) -> float:
        return abs(math.log2(one.layout.ways(axis) / other.layout.ways(axis)))

    axes = one.layout.axes
    steps = doublings(axes.tensor) + 0.7 * doublings(axes.expert) + 0.3 * doublings(axes.fsdp)
    for name, value in one.variant.options.items():
        if isinstance(value, int):  # A count, such as of microbatches.
            steps += 0.4 * abs(math.log2(value / other.variant.options[name]))
        elif value != other.variant.options[name]:
            steps += 1
    if one.layout.remark != other.layout.remark:
        steps += 1
    if one.variant.is_sequence_parallel != other.variant.is_sequence_parallel:
        steps += 0.5
    if not one.layout.is_constrained and one.layout.is_gathered != other.layout.is_gathered:
        steps += 3  # Under FSDP, XLA may move the activations in place of the weights.
    return steps
