"""The time of a step: an estimate, and a roofline floor that no run can beat.

All of it is arithmetic on plain numbers, for one device and one call. `estimate` is the model,
and `time_of_run` feeds it a run's records.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from jaxviz.display import Shown
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.links import Price
from jaxviz.steps.records import Matmuls, RunRecord

Limit = Literal["compute", "memory bandwidth", "traffic", "latency"]


class Constants(NamedTuple):
    """The three fitted numbers of a kind of hardware. `benchmarks/step_time.py` fits them.

    Attributes:
        efficiency: The share of the peak that matmuls sustain through a step.
        passes: How often the operations between matmuls read or write a matmul's result.
        overlap: The share that compute hides, of the traffic that it could hide.
    """

    efficiency: float
    passes: float
    overlap: float


# A preset has its own efficiency, and other hardware gets about their mean.
FITTED = {"gpu": Constants(0.65, 3.2, 0.81), "tpu": Constants(0.8, 4.3, 0.65)}

# These are assumed, not fitted. A fused attention kernel also computes a softmax, which keeps it
# below a matmul's rate. Each matmul starts a kernel of its own and one for what follows it.
_ATTENTION_SHARE = 0.7
_MEMORY_SHARE = 0.9
_SECONDS_TO_START = 2 * 1.5e-6


@dataclass(frozen=True)
class Traffic:
    """A collective and how often it runs. None is an unknown count, which is estimated as 1.

    Attributes:
        is_blocking: Whether it passes one matmul's result to another, so that compute waits for
            it. Gathering weights or reducing their gradients does not.
    """

    price: Price
    count: float | None = 1
    axes: tuple[str, ...] = ()
    is_blocking: bool = False


@dataclass(frozen=True, repr=False)
class Timing(Shown):
    """An estimate of one call of a step, from `run.timing`. Nothing in it was measured.

    Attributes:
        step_seconds: The estimate: `compute_seconds` and `exposed_seconds` together.
        floor_seconds: No run of this program on this hardware can be faster.
        compute_seconds: The step if communication were free.
        memory_seconds: The part of `compute_seconds` that waits for a device's own memory.
        traffic_seconds: All collectives, one after another.
        exposed_seconds: The part of `traffic_seconds` that compute does not hide.
        exposed_by_axes: The same, by the mesh axes that collectives run over, largest first.
        limit: "compute", "memory bandwidth", "traffic" or "latency".
        utilisation: The share of the peak FLOP/s that the step uses. What is recomputed counts,
            and what several devices repeat counts once.
        model_utilisation: For a built-in step, the same for the model's own FLOPs (MFU).
        tokens_per_second: For a built-in step, on all devices together.

    Example:
        >>> x = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
        >>> run = jv.dry_run(lambda x: x @ x, x, plan=jv.Plan("data=1"), hardware="tpu-v5p")
        >>> run.timing.limit
        'compute'
    """

    step_seconds: float
    floor_seconds: float
    compute_seconds: float
    memory_seconds: float
    traffic_seconds: float
    exposed_seconds: float
    exposed_by_axes: dict[tuple[str, ...], float] = field(hash=False)
    limit: Limit
    utilisation: float
    model_utilisation: float | None = None
    tokens_per_second: float | None = None


def constants_of(hardware: Hardware) -> Constants:
    usual = FITTED.get(hardware.platform, FITTED["gpu"])
    return usual._replace(efficiency=hardware.efficiency or usual.efficiency)


def estimate(
    hardware: Hardware,
    matmuls: Sequence[Matmuls],
    traffic: Sequence[Traffic] = (),
    *,
    memory_traffic: float = 0,
    argument_bytes: float = 0,
    constants: Constants | None = None,
) -> Timing | None:
    """None without the hardware's FLOP/s and memory bandwidth.

    `memory_traffic` is the least that the step moves through memory: a run's `touched_bytes`.
    """
    if not hardware.rates or not hardware.memory_bandwidth:
        return None
    efficiency, passes, overlap = constants or constants_of(hardware)
    bandwidth = hardware.memory_bandwidth * _MEMORY_SHARE
    arithmetic = memory = useful = least = 0.0
    for x in matmuls:
        at_peak = x.flops / (hardware.peak_flops(x.dtype) or 1)
        busy = at_peak / efficiency / (_ATTENTION_SHARE if x.is_attention else 1)
        arithmetic += busy
        memory += max(0, (x.operand_bytes + x.result_bytes) / bandwidth - busy)
        memory += passes * x.result_bytes / bandwidth
        useful += at_peak / x.repeats
        least += at_peak if x.is_sure else 0
    # Matmuls have paid for the arguments that they read. What is left is, say, an optimizer's.
    paid = min(argument_bytes, sum(x.operand_bytes for x in matmuls))
    memory += max(0, memory_traffic - paid) / bandwidth
    latency = max(1, sum(x.calls for x in matmuls)) * _SECONDS_TO_START
    compute = arithmetic + memory + latency

    sent = sum(_expected_seconds(x) for x in traffic)
    exposed_by_axes = _exposed_seconds(traffic, overlap, arithmetic, hardware.platform)
    exposed = sum(exposed_by_axes.values())

    # The cache may hold the first bytes that are read and the last that are written.
    streamed = max(0, memory_traffic - 2 * hardware.cache_bytes) / hardware.memory_bandwidth
    floor = max(least, streamed, _floor_on_links(traffic))
    compute = max(compute, floor - exposed)
    causes: dict[Limit, float] = {
        "compute": arithmetic,
        "memory bandwidth": memory,
        "latency": latency,
    }
    return Timing(
        step_seconds=compute + exposed,
        floor_seconds=floor,
        compute_seconds=compute,
        memory_seconds=memory,
        traffic_seconds=sent,
        exposed_seconds=exposed,
        exposed_by_axes=exposed_by_axes,
        limit="traffic" if sent > compute else max(causes, key=causes.__getitem__),
        utilisation=useful / (compute + exposed),
    )


def _expected_seconds(traffic: Traffic) -> float:
    return traffic.price.expected * (1 if traffic.count is None else traffic.count)


def _exposed_seconds(
    traffic: Sequence[Traffic], overlap: float, cover: float, platform: str
) -> dict[tuple[str, ...], float]:
    """`cover` is the seconds of arithmetic that traffic can run beside."""

    def can_hide(x: Traffic) -> bool:
        # The TPU compiler cuts a collective and its matmul into pieces that run side by side.
        return platform == "tpu" or not x.is_blocking

    hideable = sum(_expected_seconds(x) for x in traffic if can_hide(x))
    hidden = overlap * min(1, cover / hideable) if hideable else 0
    by_axes: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for x in traffic:
        by_axes[x.axes] += _expected_seconds(x) * (1 - hidden if can_hide(x) else 1)
    return dict(sorted(by_axes.items(), key=lambda pair: -pair[1]))


def _floor_on_links(traffic: Sequence[Traffic]) -> float:
    """Collectives over the same axes need the same links. Others may run beside them."""
    by_axes: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for x in traffic:
        by_axes[x.axes] += x.price.least * (x.count or 0)
    return max(by_axes.values(), default=0.0)


def time_of_run(run: RunRecord, constants: Constants | None = None) -> Timing | None:
    """None if a rate or a link speed is not known, or a part of the step could not be read."""
    if run.unread or run.unknown:
        return None
    traffic = [Traffic(x.price, x.count, x.axes, x.is_blocking) for x in run.collectives if x.price]
    if run.hardware is None or len(traffic) < len(run.collectives):
        return None
    found = estimate(
        run.hardware,
        run.work,
        traffic,
        memory_traffic=run.touched_bytes,
        argument_bytes=run.argument_bytes + run.constant_bytes,
        constants=constants,
    )
    if found is None or run.workload is None:
        return found
    peak = run.hardware.peak_flops(run.workload.compute_dtype) or 1
    return replace(
        found,
        model_utilisation=run.workload.model_flops / (run.mesh.size * peak * found.step_seconds),
        tokens_per_second=run.workload.tokens / found.step_seconds,
    )
