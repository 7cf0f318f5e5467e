"""Accelerators that a mesh is designed for: their memory and their links."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Literal, NamedTuple

import jax
import psutil

from jaxviz.display import Shown
from jaxviz.hardware import cuda_plugin
from jaxviz.text import size

ATTACHED = "attached"


class Torus(NamedTuple):
    """Chips wired to their neighbours, across hosts, up to the size of a pod."""

    rank: int
    pod: int
    wrap_side: int  # A side wraps around into a ring if its length is a multiple of this.
    wrap_slice: int  # No side wraps around in a slice of fewer chips.


@dataclass(frozen=True, repr=False)
class Hardware(Shown):
    """One kind of device, and how devices of that kind are joined.

    Bandwidths are bytes a second, one way, for one device. A time that needs a missing one is None.

    Args:
        name: What to call it in reports.
        memory_bytes: The memory of one device.
        devices_per_host: How many devices share a host.
        link_bandwidth: Between devices of one host. On a TPU, one link of the torus.
        network_bandwidth: Between hosts. On a TPU, between pods.
        platform: "gpu", "tpu" or "cpu". It chooses a dry run's default compiler.
        torus: How a TPU's chips are wired.

    Example:
        >>> l40s = jv.Hardware("L40S", memory_bytes=48e9, devices_per_host=4, link_bandwidth=25e9)
        >>> l40s.capacity
        '44.7 GiB (48 GB)'
    """

    name: str
    memory_bytes: int
    devices_per_host: int = 8
    link_bandwidth: float | None = None
    network_bandwidth: float | None = None
    platform: Literal["gpu", "tpu", "cpu"] = field(default="gpu", kw_only=True)
    torus: Torus | None = field(default=None, kw_only=True)
    # Left out of __init__, so that an altered copy of a preset claims no source.
    sources: Mapping[str, str] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        examples = {"memory_bytes": "80e9", "devices_per_host": "8"}
        bandwidths = {"link_bandwidth": "450e9", "network_bandwidth": "50e9"}
        for name, example in (examples | bandwidths).items():
            value = getattr(self, name)
            least = 1 if name == "devices_per_host" else 1e6  # Catches gigabytes given as bytes.
            if value is None and name in bandwidths:
                continue
            if not isinstance(value, Real) or not least <= float(value) < math.inf:
                raise ValueError(
                    f"{name} is {value!r}. Give a number of at least {least:,.0f}, "
                    f"as in {name}={example}."
                )
            if name in examples:
                object.__setattr__(self, name, round(float(value)))

    @classmethod
    def preset(cls, name: str) -> "Hardware":
        """Look up known hardware.

        Args:
            name: "h100", "a100", "tpu-v5e", "tpu-v5p", or "attached" for this machine.

        Returns:
            The hardware. Printing it shows the source of each figure.

        Example:
            >>> jv.Hardware.preset("tpu-v5p").devices_per_host
            4
        """
        key = re.sub(r"[\W_]|nvidia|tpu", "", str(name).lower())
        if key == ATTACHED:
            return _attached()
        for known, hardware in PRESETS.items():
            if key == known.removeprefix("tpu-"):
                return hardware
        raise ValueError(
            f"There is no hardware {name!r}. Choose from {', '.join([*PRESETS, ATTACHED])}, or "
            "describe your own: jv.Hardware('name', memory_bytes=48e9, devices_per_host=4)."
        )

    @property
    def capacity(self) -> str:
        """One device's memory as text."""
        return f"{size(self.memory_bytes)} ({self.memory_bytes / 1e9:.3g} GB)"


HardwareLike = Hardware | str | None


def as_hardware(given: HardwareLike) -> Hardware | None:
    return given if isinstance(given, Hardware | None) else Hardware.preset(given)


def _sourced(hardware: Hardware, source: str, **others: str) -> Hardware:
    sources = dict.fromkeys(("memory", "host", "link", "network"), source) | others
    object.__setattr__(hardware, "sources", sources)
    return hardware


_GPU_CHAPTER, _TPU_CHAPTER = (f"How to Scale Your Model, chapter {n}" for n in (12, 2))
_AZURE = "Azure's ND A100 v4 documentation, a 200 Gb/s adapter for each GPU"
_tpu = partial(Hardware, platform="tpu")
_V5E = _tpu("TPU v5e", 16 * 10**9, 8, 45e9, 3.125e9, torus=Torus(2, 256, 16, 16))
_V5P = _tpu("TPU v5p", 96 * 10**9, 4, 90e9, 6.25e9, torus=Torus(3, 8960, 4, 64))
PRESETS = {
    "h100": _sourced(Hardware("H100", 80 * 10**9, 8, 450e9, 50e9), _GPU_CHAPTER),
    "a100": _sourced(Hardware("A100", 80 * 10**9, 8, 300e9, 25e9), _GPU_CHAPTER, network=_AZURE),
    "tpu-v5e": _sourced(_V5E, _TPU_CHAPTER),
    "tpu-v5p": _sourced(_V5P, _TPU_CHAPTER),
}
# PCIe cards of the same name have other links, so they match no preset.
_DEVICE_KINDS = {
    "h100": "H100.*HBM3",
    "a100": "A100-SXM",
    "tpu-v5e": "v5 ?(lite|e)",
    "tpu-v5p": "v5",
}


def _attached() -> Hardware:
    cuda_plugin.allow_no_gpu()
    devices = jax.local_devices()
    first, read = devices[0], "read from this machine"
    if first.platform == "cpu":
        share = psutil.virtual_memory().total // len(devices)
        simulated = Hardware("simulated CPU device", share, len(devices), platform="cpu")
        return _sourced(simulated, "no hardware", memory="a share of the host's", host=read)
    limit = min(device.memory_stats()["bytes_limit"] for device in devices)
    found, links = Hardware("", limit), "no preset describes this device"
    for name, pattern in _DEVICE_KINDS.items():
        if re.search(pattern, first.device_kind):
            found, links = PRESETS[name], f"assumed from the {name} preset, not measured"
            break
    label = f"attached {first.device_kind}"
    found = replace(found, name=label, memory_bytes=limit, devices_per_host=len(devices))
    return _sourced(found, links, memory="the most that JAX may allocate here", host=read)
