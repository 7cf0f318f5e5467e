"""The time and memory of a plan that has not been compiled. Rough figures, to prune by."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxviz.hardware import links
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, OPTIMIZER, PARAMETER
from jaxviz.planning import assignment
from jaxviz.steps import cost
from jaxviz.steps.cost import Matmuls, Traffic
from jaxviz.steps.run import DryRun
from jaxviz.steps.search.layouts import Trial

_ITEM_BYTES = {"float32": 4, "bfloat16": 2}
_FLOAT32 = 4


@dataclass(frozen=True)
class Demands:
    """Figures for one step on all devices together.

    Attributes:
        flops: Those of matmuls with weights, with all recomputation.
        dtype: That of the matmuls.
        item_bytes: Of a weight as it is gathered, and of its gradient as it is summed.
        is_training: Whether there are gradients, and so a second pass over the weights.
        matrices: How many weights are multiplied by, one after another.
        whole_result_bytes: The results of matmuls that the tensor axis does not split.
        split_result_bytes: Those that it does.
        summed_bytes: The activations that are summed along the tensor axis.
        routed_bytes: The activations that go to the experts and back.
        gradient_bytes: What one parameter's gradient takes.
        whole_bytes: The activations at the peak that the tensor axis does not split.
        split_bytes: Those that it does.
        gathered_bytes: The weights that FSDP has gathered at the peak.
    """

    flops: float
    attention_flops: float
    dtype: str
    item_bytes: float
    is_training: bool
    matrices: int
    whole_result_bytes: float
    split_result_bytes: float
    summed_bytes: float
    routed_bytes: float
    gradient_bytes: float
    whole_bytes: float
    split_bytes: float
    gathered_bytes: float


def training_demands(step: Any, remat: str, accumulation: int) -> Demands:
    """From the architecture of a step that `jv.training_step` made."""
    config, options, tokens = step.config, step.options, step.tokens
    item, width, layers = _ITEM_BYTES[options["compute_dtype"]], config.width, config.layers
    heads = config.heads * config.head
    qkv = heads + 2 * config.kv_heads * config.head
    visits = config.chosen_experts * options["capacity_factor"] if config.experts else 0
    hidden = visits * config.expert_mlp or config.mlp
    widened = hidden if config.positions else 2 * hidden

    # A layer's multiplications for one token. The mask hides half of attention's.
    projections, attention = width * qkv, heads * (options["length"] + 256)
    rest, last = width * (heads + widened), width * hidden
    # A layer's last matmul is computed again only to weigh the experts' results.
    beyond_qkv = rest + (last if visits else 0)
    again = {"qkv": beyond_qkv, "full": projections + beyond_qkv}.get(remat, 0)
    layer = 3 * (projections + rest + last) + again
    results = qkv + heads + hidden + widened + {"qkv": widened, "full": qkv + widened}.get(remat, 0)

    # What a layer saves for one token, as (whole, split by the tensor axis).
    everything = (15 * width + 2 * visits * width, qkv + 2 * heads + 3 * widened)
    saved = {
        "none": everything,
        "minimal": ((2 + 2 * visits) * width, qkv + widened),
        "qkv": (width, qkv),
        "full": (width, 0),
    }[remat]
    logits = 2 * config.vocabulary
    passes = 2 if remat in ("none", "minimal") else 3
    at_once = tokens * item / accumulation
    table = width * config.vocabulary
    return Demands(
        flops=2 * tokens * (layers * layer + 3 * table),
        attention_flops=2 * tokens * layers * attention * (3.5 if remat == "none" else 4.5),
        dtype=options["compute_dtype"],
        item_bytes=item,
        is_training=True,
        matrices=7 * layers,
        whole_result_bytes=tokens * item * layers * width * (3 + 3 * (visits or 1) + passes - 1),
        split_result_bytes=tokens * item * (layers * results + config.vocabulary),
        summed_bytes=tokens * item * width * layers * (2 + passes),
        routed_bytes=tokens * item * width * layers * visits * 2 * passes,
        gradient_bytes=_FLOAT32 * (2 if accumulation > 1 else 1),
        whole_bytes=at_once * (layers * saved[0] + 8 * width),
        split_bytes=at_once * (layers * saved[1] + max(everything[1], logits)),
        gathered_bytes=2 * item * max(table, step.parameters / layers),
    )


def measured_demands(placement: Placement, run: DryRun | None) -> Demands:
    """From the arguments' shapes, as if every token met every weight once, and from a dry run."""
    by_role = list(zip(placement, placement.roles, strict=True))
    weights = [leaf for leaf, role in by_role if role == PARAMETER and leaf.shape]
    elements = sum(math.prod(leaf.shape) for leaf in weights) or 1
    item = sum(leaf.nbytes for leaf in weights) / elements or _FLOAT32
    if run is None:
        is_training = OPTIMIZER in placement.roles
        flops, dtype = 2.0 * elements * _tokens(placement) * (3 if is_training else 1), "bfloat16"
    else:
        is_training = any(work.phase == "backward" for work in run.work)
        flops = run.mesh.size * sum(work.flops / work.repeats for work in run.work)
        dtype = max(run.work, key=lambda work: work.flops).dtype if run.work else "bfloat16"
    tokens = flops / (2 * elements * (3 if is_training else 1))
    # Matrices come in pairs, and a pair's result has the length of their shorter side.
    sides = sum(math.prod(x.shape) / max(x.shape) for x in weights if len(x.shape) > 1 and x.nbytes)
    summed, activations = tokens * item * sides * (1 if is_training else 0.5), 0.0
    if run is not None:
        gradients = assignment.by_role(run.placement)[PARAMETER] if is_training else 0
        activations = max(run.total_bytes - run.argument_bytes - gradients, 0) * run.mesh.size
    return Demands(
        flops=flops,
        attention_flops=0,
        dtype=dtype,
        item_bytes=item,
        is_training=is_training,
        matrices=max(len(weights), 1),
        whole_result_bytes=summed,
        split_result_bytes=summed,
        summed_bytes=summed,
        routed_bytes=0,
        gradient_bytes=item if is_training else 0,
        whole_bytes=activations / 2,
        split_bytes=activations / 2,
        gathered_bytes=item * sum(math.prod(x.shape[-2:]) for x in weights),  # One of each stack.
    )


def _tokens(placement: Placement) -> int:
    """An integer stands for a token. Floats make one along their last dimension."""
    inputs = [x for x, role in zip(placement, placement.roles, strict=True) if role == INPUT]
    return max(
        (math.prod(x.shape if "int" in x.dtype else x.shape[:-1]) for x in inputs), default=1
    )


_RATES = ("flops", "memory_bandwidth", "link_bandwidth", "network_bandwidth")
_EXTRA_GATHER = 1.1  # Sequence parallelism gathers a layer's input again for its gradient.


class Guess(NamedTuple):
    seconds: float
    argument_bytes: int
    temp_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.argument_bytes + self.temp_bytes


class _Sent(NamedTuple):
    """`nbytes` is for all `times` executions together."""

    kind: str
    axes: tuple[str, ...]
    nbytes: float
    times: int
    is_blocking: bool = False


class Arithmetic:
    """A rate that the hardware lacks is taken from an H100. That only decides what is compiled."""

    def __init__(self, hardware: Hardware) -> None:
        usual = Hardware.preset("h100")
        missing = {name: getattr(usual, name) for name in _RATES if not getattr(hardware, name)}
        self._hardware = replace(hardware, **missing)

    def guess(self, trial: Trial, demands: Demands) -> Guess:
        layout = trial.layout
        sent = [*_of_weights(trial, demands), *_of_activations(trial, demands)]
        seconds = self._seconds(
            layout.plan.mesh, _matmuls(trial, demands), sent, 2 * layout.argument_bytes
        )
        return Guess(seconds, layout.argument_bytes, _temp_bytes(trial, demands))

    def found(self, run: DryRun) -> Guess:
        """A dry run in the same terms."""
        seconds = run.step_seconds
        if seconds is None:
            sent = [
                _Sent(x.kind, x.axes, x.total_bytes, x.count or 1, x.is_blocking)
                for x in run.collectives
            ]
            seconds = self._seconds(run.mesh.sizes, run.work, sent, run.touched_bytes)
        return Guess(seconds, run.argument_bytes, run.total_bytes - run.argument_bytes)

    def _seconds(
        self,
        mesh: Mapping[str, int],
        matmuls: Sequence[Matmuls],
        sent: Iterable[_Sent],
        touched: int,
    ) -> float:
        traffic = []
        for kind, axes, nbytes, count, is_blocking in sent:
            if price := axes and links.price(kind, nbytes / count, axes, mesh, self._hardware):
                traffic.append(Traffic(price, count, axes, is_blocking))
        estimate = cost.estimate(self._hardware, matmuls, traffic, touched_bytes=touched)
        assert estimate is not None, "Every rate is filled in."
        return estimate.step_seconds


def _matmuls(trial: Trial, demands: Demands) -> list[Matmuls]:
    layout = trial.layout
    batch, tensor = layout.ways(*layout.batch_axes), layout.ways(layout.axes.tensor)
    share = (1 - layout.tensor_share + layout.tensor_share / tensor) / batch
    used = sum(held * layout.ways(*route.gathered) for route, held in layout.weights.items())
    weights = used * demands.item_bytes * trial.microbatches
    results = demands.whole_result_bytes / batch + demands.split_result_bytes * share
    passes = 3 if demands.is_training else 1
    products = Matmuls(
        round(demands.flops * share),
        dtype=demands.dtype,
        operand_bytes=round(passes * weights + results),
        result_bytes=round(results + (weights if demands.is_training else 0)),
        calls=passes * demands.matrices * trial.microbatches,
    )
    attention = round(demands.attention_flops * share)
    return [products, Matmuls(attention, dtype=demands.dtype, is_attention=True)]


def _of_weights(trial: Trial, demands: Demands) -> Iterator[_Sent]:
    """XLA gathers the weights, and sums their gradients, once for each microbatch."""
    count = demands.matrices * trial.microbatches
    for route, held in trial.layout.weights.items():
        shards = held * demands.item_bytes * trial.microbatches
        whole = shards * trial.layout.ways(*route.gathered)
        yield _Sent("all-gather", route.gathered, whole, count)
        if demands.is_training:
            yield _Sent("all-gather", route.gathered, whole, count)
            yield _Sent("reduce-scatter", route.gathered, whole, count)
            yield _Sent("all-reduce", route.copied, shards, count)


def _of_activations(trial: Trial, demands: Demands) -> Iterator[_Sent]:
    layout = trial.layout
    batch, count = layout.ways(*layout.batch_axes), demands.matrices * trial.microbatches
    summed = demands.summed_bytes / batch * (_EXTRA_GATHER if trial.splits_length else 1)
    if layout.ways(layout.axes.tensor) > 1 and layout.tensor_share:
        yield _Sent("all-reduce", (layout.axes.tensor,), summed, count, is_blocking=True)
    if layout.ways(layout.axes.expert) > 1 and demands.routed_bytes:
        routed = demands.routed_bytes / batch
        yield _Sent("all-to-all", (layout.axes.expert,), routed, count, is_blocking=True)


def _temp_bytes(trial: Trial, demands: Demands) -> float:
    layout = trial.layout
    batch, tensor = layout.ways(*layout.batch_axes), layout.ways(layout.axes.tensor)
    whole = demands.whole_bytes / (tensor if trial.splits_length else 1)
    activations = (whole + demands.split_bytes / tensor) / batch
    gradients = demands.gradient_bytes * sum(layout.weights.values())
    gathered = demands.gathered_bytes / layout.ways(layout.axes.tensor, layout.axes.expert)
    return activations + gradients + (gathered if layout.is_gathered else 0)
