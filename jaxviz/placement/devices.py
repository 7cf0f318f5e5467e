"""Devices and meshes as records."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxviz import _limits
from jaxviz._text import count

PLANNED = "planned"


class Device(NamedTuple):
    """One device. A plan's devices, which do not exist, have the platform "planned"."""

    id: int
    platform: str
    process: int = 0

    def __str__(self) -> str:
        return f"{self.platform}:{self.id}"


def as_device(device: Any) -> Device:
    """The record of a JAX device."""
    if isinstance(device, Device):
        return device
    return Device(device.id, device.platform, device.process_index)


def display_order(device: Device) -> tuple[bool, str, int, int]:
    return (device.platform == "cpu", device.platform, device.process, device.id)


def describe(devices: Collection[Device]) -> str:
    """How many devices of each kind, saying which are not hardware."""
    phrases = []
    for platform, number in Counter(device.platform for device in devices).items():
        if platform == PLANNED:
            phrases.append(count(number, "planned device"))
        elif platform == "cpu":
            is_host_cpu = number == 1 and Device(0, "cpu") in devices
            phrases.append("the CPU" if is_host_cpu else count(number, "simulated CPU device"))
        else:
            phrases.append(count(number, platform.upper()))
    hosts = len({device.process for device in devices})
    return (" and ".join(phrases) or "no device") + (f" in {hosts:,} hosts" if hosts > 1 else "")


@lru_cache(maxsize=4)
def _planned_devices(number: int) -> tuple[Device, ...]:
    return tuple(Device(id, PLANNED) for id in range(number))


@dataclass(frozen=True)
class DeviceMesh:
    """Named axes over devices in row-major order. A lone device is a mesh with no axes."""

    axis_names: tuple[str, ...]
    axis_sizes: tuple[int, ...]
    axis_types: tuple[str, ...]
    real_devices: tuple[Device, ...] | None = None

    def __post_init__(self) -> None:
        _limits.require(self.size, _limits.DEVICES, "devices", "Use a smaller mesh.")

    @property
    def size(self) -> int:
        return math.prod(self.axis_sizes)

    @property
    def planned(self) -> bool:
        return self.real_devices is None

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.real_devices or _planned_devices(self.size)

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.axis_sizes, strict=True))

    @cached_property
    def ids(self) -> np.ndarray:
        return np.arange(self.size) if self.planned else np.array([d.id for d in self.devices])

    @cached_property
    def positions(self) -> dict[Device, int]:
        return {device: position for position, device in enumerate(self.devices)}

    @cached_property
    def _hash(self) -> int:
        # Integers alone: a hash of strings would go stale in a pickle.
        return hash((self.axis_sizes, () if self.planned else tuple(self.ids.tolist())))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        axes = zip(self.axis_names, self.axis_sizes, self.axis_types, strict=True)
        return ", ".join(f"{name}={size} ({kind})" for name, size, kind in axes) or "no axes"

    def __repr__(self) -> str:
        return f"DeviceMesh({self} on {describe(self.devices)})"
