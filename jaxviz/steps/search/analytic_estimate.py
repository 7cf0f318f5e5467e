"""The time and memory of a plan that has not been compiled, from a step's `Demands`.

These are rough figures to prune by. They go through the same roofline model as a dry run's.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxviz.hardware import links
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, OPTIMIZER, PARAMETER
from jaxviz.planning import assignment
from jaxviz.steps import cost
from jaxviz.steps.cost import Traffic
from jaxviz.steps.records import Matmuls
from jaxviz.steps.run import DryRun
from jaxviz.steps.search.layouts import Trial
from jaxviz.steps.workload import Demands

_FLOAT32_BYTES = 4
_RATES = ("flops", "memory_bandwidth", "link_bandwidth", "network_bandwidth")
_EXTRA_GATHER = 1.1  # Sequence parallelism gathers a layer's input again for its gradient.


class Guess(NamedTuple):
    """One step's time, and its bytes on one device."""

    seconds: float
    argument_bytes: int
    temp_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.argument_bytes + self.temp_bytes


class _Transfer(NamedTuple):
    """`nbytes` is for all `times` executions together."""

    kind: str
    axes: tuple[str, ...]
    nbytes: float
    times: int
    is_blocking: bool = False


class AnalyticModel:
    """A rate that the hardware lacks is taken from an H100. That only decides what is compiled."""

    def __init__(self, hardware: Hardware) -> None:
        usual = Hardware.preset("h100")
        missing = {name: getattr(usual, name) for name in _RATES if not getattr(hardware, name)}
        self._hardware = replace(hardware, **missing)

    def guess(self, trial: Trial, demands: Demands) -> Guess:
        layout = trial.layout
        sent = [*_weight_traffic(trial, demands), *_activation_traffic(trial, demands)]
        moved = 2 * layout.argument_bytes  # Each is read, and written again.
        seconds = self._seconds(layout.plan.mesh, _matmuls(trial, demands), sent, moved)
        return Guess(seconds, layout.argument_bytes, _temp_bytes(trial, demands))

    def from_run(self, run: DryRun) -> Guess:
        """A dry run in the same terms."""
        seconds = run.step_seconds
        if seconds is None:
            sent = [
                _Transfer(x.kind, x.axes, x.total_bytes, x.count or 1, x.is_blocking)
                for x in run.collectives
            ]
            seconds = self._seconds(run.mesh.sizes, run.work, sent, run.touched_bytes)
        return Guess(seconds, run.argument_bytes, run.total_bytes - run.argument_bytes)

    def _seconds(
        self,
        mesh: Mapping[str, int],
        matmuls: Sequence[Matmuls],
        sent: Iterable[_Transfer],
        memory_traffic: int,
    ) -> float:
        traffic = []
        for kind, axes, nbytes, count, is_blocking in sent:
            if price := axes and links.price(kind, nbytes / count, axes, mesh, self._hardware):
                traffic.append(Traffic(price, count, axes, is_blocking))
        estimate = cost.estimate(self._hardware, matmuls, traffic, memory_traffic=memory_traffic)
        assert estimate is not None, "Every rate is filled in."
        return estimate.step_seconds


def _matmuls(trial: Trial, demands: Demands) -> list[Matmuls]:
    layout = trial.layout
    batch, tensor = layout.batch_ways, layout.tensor_ways
    share = (1 - layout.tensor_share + layout.tensor_share / tensor) / batch
    used = sum(held * layout.ways(*route.gathered) for route, held in layout.weights.items())
    weights = used * demands.item_bytes * trial.variant.microbatches
    results = demands.replicated_result_bytes / batch + demands.tensor_sharded_result_bytes * share
    passes = 3 if demands.has_backward_pass else 1
    products = Matmuls(
        round(demands.flops * share),
        dtype=demands.dtype,
        operand_bytes=round(passes * weights + results),
        result_bytes=round(results + (weights if demands.has_backward_pass else 0)),
        calls=passes * demands.matrices * trial.variant.microbatches,
    )
    attention = round(demands.attention_flops * share)
    return [products, Matmuls(attention, dtype=demands.dtype, is_attention=True)]


def _weight_traffic(trial: Trial, demands: Demands) -> Iterator[_Transfer]:
    """XLA gathers the weights, and sums their gradients, once for each microbatch."""
    count = demands.matrices * trial.variant.microbatches
    for route, held in trial.layout.weights.items():
        shards = held * demands.item_bytes * trial.variant.microbatches
        whole = shards * trial.layout.ways(*route.gathered)
        yield _Transfer("all-gather", route.gathered, whole, count)
        if demands.has_backward_pass:
            yield _Transfer("all-gather", route.gathered, whole, count)
            yield _Transfer("reduce-scatter", route.gathered, whole, count)
            yield _Transfer("all-reduce", route.copied, shards, count)


def _activation_traffic(trial: Trial, demands: Demands) -> Iterator[_Transfer]:
    layout = trial.layout
    batch, count = layout.batch_ways, demands.matrices * trial.variant.microbatches
    summed = (
        demands.all_reduced_bytes
        / batch
        * (_EXTRA_GATHER if trial.variant.is_sequence_parallel else 1)
    )
    if layout.tensor_ways > 1 and layout.tensor_share:
        yield _Transfer("all-reduce", (layout.axes.tensor,), summed, count, is_blocking=True)
    if layout.ways(layout.axes.expert) > 1 and demands.routed_bytes:
        routed = demands.routed_bytes / batch
        yield _Transfer("all-to-all", (layout.axes.expert,), routed, count, is_blocking=True)


def _temp_bytes(trial: Trial, demands: Demands) -> float:
    layout = trial.layout
    batch, tensor = layout.batch_ways, layout.tensor_ways
    whole = demands.replicated_peak_bytes / (tensor if trial.variant.is_sequence_parallel else 1)
    activations = (whole + demands.tensor_sharded_peak_bytes / tensor) / batch
    gradients = demands.gradient_bytes * sum(layout.weights.values())
    gathered = demands.gathered_bytes / layout.ways(layout.axes.tensor, layout.axes.expert)
    return activations + gradients + (gathered if layout.is_gathered else 0)


def inferred_demands(placement: Placement, run: DryRun | None) -> Demands:
    """For a step that does not state its own, from its arguments and, once there is one, a run.

    Every token is taken to meet every weight once, and the tensor axis to split half of the
    activations.
    """
    by_role = list(zip(placement, placement.roles, strict=True))
    weights = [leaf for leaf, role in by_role if role == PARAMETER and leaf.shape]
    elements = sum(math.prod(leaf.shape) for leaf in weights) or 1
    item = sum(leaf.nbytes for leaf in weights) / elements or _FLOAT32_BYTES
    if run is None:
        has_backward_pass = OPTIMIZER in placement.roles
        flops, dtype = (
            2.0 * elements * _tokens(placement) * (3 if has_backward_pass else 1),
            "bfloat16",
        )
    else:
        has_backward_pass = any(work.phase == "backward" for work in run.work)
        flops = run.mesh.size * sum(work.flops / work.repeats for work in run.work)
        dtype = max(run.work, key=lambda work: work.flops).dtype if run.work else "bfloat16"
    tokens = flops / (2 * elements * (3 if has_backward_pass else 1))
    # Matrices come in pairs, and a pair's result has the length of their shorter side.
    sides = sum(math.prod(x.shape) / max(x.shape) for x in weights if len(x.shape) > 1 and x.nbytes)
    summed, activations = tokens * item * sides * (1 if has_backward_pass else 0.5), 0.0
    if run is not None:
        gradients = assignment.by_role(run.placement)[PARAMETER] if has_backward_pass else 0
        activations = max(run.total_bytes - run.argument_bytes - gradients, 0) * run.mesh.size
    return Demands(
        flops=flops,
        attention_flops=0,
        dtype=dtype,
        item_bytes=item,
        has_backward_pass=has_backward_pass,
        matrices=max(len(weights), 1),
        replicated_result_bytes=summed,
        tensor_sharded_result_bytes=summed,
        all_reduced_bytes=summed,
        routed_bytes=0,
        gradient_bytes=item if has_backward_pass else 0,
        replicated_peak_bytes=activations / 2,
        tensor_sharded_peak_bytes=activations / 2,
        gathered_bytes=item * sum(math.prod(x.shape[-2:]) for x in weights),  # One of each stack.
    )


def _tokens(placement: Placement) -> int:
    """An integer stands for a token. Floats make one along their last dimension."""
    inputs = [x for x, role in zip(placement, placement.roles, strict=True) if role == INPUT]
    return max(
        (math.prod(x.shape if "int" in x.dtype else x.shape[:-1]) for x in inputs), default=1
    )
