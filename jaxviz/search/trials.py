"""The plans and options that could be compiled, each with arithmetic's guess at its cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxviz.compiler.step import Step
from jaxviz.placement.shapes import divisors
from jaxviz.planning.plan import Plan
from jaxviz.search.layouts import Layout

_SEQUENCE_PARALLEL = "sequence parallel"


@dataclass(frozen=True, eq=False)
class Trial:
    """`options` are a training step's. `splits_length` is Megatron's sequence parallelism."""

    layout: Layout
    options: dict[str, Any] = field(default_factory=dict)
    splits_length: bool = False

    @property
    def plan(self) -> Plan:
        plan = self.layout.plan
        if not self.splits_length:
            return plan
        return plan.replace(logical_axes=[*plan.logical_axes, ("length", self.layout.axes.tensor)])

    @property
    def remark(self) -> str:
        return _SEQUENCE_PARALLEL if self.splits_length else self.layout.remark

    @property
    def microbatches(self) -> int:
        return self.options.get("accumulation", 1)


def trials_of(step: Step, layouts: Sequence[Layout], fixed: Mapping[str, Any]) -> list[Trial]:
    if step.training is None:
        return [Trial(layout) for layout in layouts]
    for is_strict in (True, False):  # Work is repeated only where `fixed` leaves no other way.
        found = [t for layout in layouts for t in _with_options(step, layout, fixed, is_strict)]
        if found:
            break
    return found


def _with_options(
    step: Any, layout: Layout, fixed: Mapping[str, Any], is_strict: bool
) -> Iterator[Trial]:
    tensor = layout.ways(layout.axes.tensor)
    if is_strict and step.config.heads % tensor:
        return
    accumulations = divisors(step.options["batch"] // layout.ways(*layout.batch_axes))
    if "accumulation" in fixed:
        is_whole = step.options["accumulation"] in accumulations
        accumulations = [step.options["accumulation"]] if is_whole or not is_strict else []
    can_split = tensor > 1 and step.options["length"] % tensor == 0
    for remat in [step.options["remat"]] if "remat" in fixed else step.remats:
        for accumulation in accumulations:
            for splits_length in (False, True) if can_split else (False,):
                yield Trial(layout, {"remat": remat, "accumulation": accumulation}, splits_length)


def distance(one: Trial, other: Trial) -> float:
    """How little the dry run of one says of the other. Doubling the tensor axis counts 1."""

    def doublings(axis: str) -> float:
        return abs(math.log2(one.layout.ways(axis) / other.layout.ways(axis)))

    axes = one.layout.axes
    steps = doublings(axes.tensor) + 0.7 * doublings(axes.expert) + 0.3 * doublings(axes.fsdp)
    steps += 0.4 * abs(math.log2(one.microbatches / other.microbatches))
    steps += one.options.get("remat") != other.options.get("remat")
    steps += one.layout.remark != other.layout.remark
    steps += 0.5 * (one.splits_length != other.splits_length)
    if not one.options:  # Under FSDP, XLA may move a user's activations in place of the weights.
        steps += 3 * (one.layout.is_gathered != other.layout.is_gathered)
    return steps
