"""Hardware and step times in words."""

from collections.abc import Iterator

from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.timing import Timing, constants_of
from jaxviz.text import duration, shape_text, size

Facts = Iterator[tuple[str, str]]
_UNKNOWN = "not known"


def hardware_facts(hardware: Hardware) -> Facts:
    def speed(bandwidth: float | None) -> str:
        return f"{bandwidth / 1e9:g} GB/s a device, one way" if bandwidth else _UNKNOWN

    def sourced(value: str, key: str) -> str:
        return f"{value}. Source: {hardware.sources[key]}." if key in hardware.sources else value

    memory = hardware.capacity
    if hardware.usable_bytes < hardware.memory_bytes:
        memory += f", of which JAX takes {size(hardware.usable_bytes)}"
    rates = ", ".join(f"{rate / 1e12:,g} {dtype}" for dtype, rate in hardware.rates.items())
    bandwidth = hardware.memory_bandwidth
    link, network = "Inside a host", "Between hosts"
    if hardware.torus:
        link, network = f"Each link of a {hardware.torus.rank}-D torus", "Between slices"
    yield "Hardware", hardware.name
    yield "Memory", sourced(memory, "memory")
    streamed = f"{bandwidth / 1e9:,g} GB/s" if bandwidth else _UNKNOWN
    yield "Memory bandwidth", sourced(streamed, "memory_bandwidth")
    yield "Peak TFLOP/s", sourced(rates or _UNKNOWN, "flops")
    if rates:
        share = f"{constants_of(hardware).efficiency:.0%} of the peak, in estimates"
        yield "Sustained", sourced(share, "efficiency")
    yield "Devices a host", sourced(str(hardware.devices_per_host), "host")
    if hardware.slice_shape:
        yield "Slice", f"{shape_text(hardware.slice_shape)} chips. A larger mesh takes several."
    elif hardware.torus:
        yield "Slice", f"As large as the mesh, up to a pod of {hardware.torus.pod:,} chips."
    elif hardware.platform == "tpu":
        yield "Slice", "Not given, so each host is priced as a slice. Pass slice_shape."
    yield link, sourced(speed(hardware.link_bandwidth), "link")
    yield network, sourced(speed(hardware.network_bandwidth), "network")


def timing_line(timing: Timing) -> str:
    text = f"An estimated {duration(timing.step_seconds)} a step"
    if timing.tokens_per_second:
        text += f", or {_rounded(timing.tokens_per_second)} tokens a second"
    return f"{text}, limited by {timing.limit}."


def _rounded(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.0f}"


def timing_facts(timing: Timing) -> Facts:
    text = f"About {duration(timing.step_seconds)}, an estimate and not a measurement"
    if timing.traffic_seconds:
        compute, exposed = duration(timing.compute_seconds), duration(timing.exposed_seconds)
        text += f": {compute} of compute and {exposed} of exposed traffic"
    text += f". Limited by {timing.limit}."
    if timing.floor_seconds:
        text += f" No run can beat {duration(timing.floor_seconds)}."
    yield "Step time", text
    yield from utilisation_facts(timing)


def utilisation_facts(timing: Timing) -> Facts:
    if not timing.utilisation:
        return
    text = f"An estimated {timing.utilisation:.0%} of the peak FLOP/s"
    if timing.tokens_per_second:
        text += (
            f", or {timing.model_utilisation:.0%} by the model's own FLOPs (MFU). "
            f"About {_rounded(timing.tokens_per_second)} tokens a second"
        )
    yield "Utilisation", f"{text}."
