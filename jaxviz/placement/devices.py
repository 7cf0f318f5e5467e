"""Devices and meshes as records, and the shapes that a mesh can take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from jaxviz import limits
from jaxviz.text import count, printable

Shape = tuple[int, ...]


# The platforms of devices that are not attached: those of a preview, and those of a checkpoint.
PLANNED, SAVED = "planned", "saved"
_NOUNS = {PLANNED: "planned device", SAVED: "saved device", "cpu": "simulated CPU device"}


class Device(NamedTuple):
    """One device, as plain data.

    Attributes:
        id: JAX's id for the device.
        platform: Such as "gpu". It is "planned" in a preview, and "saved" in a checkpoint.
        process: The index of the process that it belongs to.

    Example:
        >>> jv.inspect(jnp.ones(4)).devices
        (Device(id=0, platform='cpu', process=0),)
    """

    id: int
    platform: str
    process: int = 0

    def __str__(self) -> str:
        return printable(f"{self.platform}:{self.id}")


def as_device(device: Any) -> Device:
    """The record of a JAX device."""
    if isinstance(device, Device):
        return device
    return Device(device.id, device.platform, device.process_index)


def display_order(device: Device) -> tuple[int, str, int, int]:
    """Accelerators, then the CPU, then planned devices."""
    rank = {"cpu": 1, PLANNED: 2}.get(device.platform, 0)
    return rank, device.platform, device.process, device.id


@dataclass(frozen=True, eq=False)
class Roster:
    """Devices as arrays, so that drawing a large plan makes no object for each of them."""

    ids: np.ndarray
    hosts: np.ndarray
    kinds: np.ndarray  # Indices into `platforms`.
    platforms: tuple[str, ...]

    @classmethod
    def of(cls, devices: Sequence[Device]) -> "Roster":
        platforms: dict[str, int] = {}
        rows = [
            (d.id, d.process, platforms.setdefault(d.platform, len(platforms))) for d in devices
        ]
        ids, hosts, kinds = np.array(rows, dtype=np.int64).reshape(-1, 3).T
        return cls(ids, hosts, kinds, tuple(platforms))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Device:
        platform = self.platforms[self.kinds[index]]
        return Device(int(self.ids[index]), platform, int(self.hosts[index]))

    @cached_property
    def host_count(self) -> int:
        return len(np.unique(self.hosts))

    def __str__(self) -> str:
        """How many devices of each kind, saying which are not hardware."""
        phrases = []
        for kind, platform in enumerate(self.platforms):
            ids = self.ids[self.kinds == kind]
            if platform == "cpu" and len(ids) == 1 and ids[0] == 0:
                phrases.append("the CPU")
            else:
                phrases.append(count(len(ids), _NOUNS.get(platform, platform.upper())))
        hosts = f" in {self.host_count:,} hosts" if self.host_count > 1 else ""
        return printable((" and ".join(phrases) or "no device") + hosts)


@lru_cache(maxsize=4)  # Every edit in the explorer makes a new mesh, as a rule of the same size.
def _planned_devices(number: int) -> tuple[Device, ...]:
    return tuple(Device(id, PLANNED) for id in range(number))


class DeviceMesh(msgspec.Struct, frozen=True, cache_hash=True, dict=True):
    """Named axes over devices in row-major order. A lone device is a mesh with no axes."""

    axis_names: tuple[str, ...]
    axis_sizes: tuple[int, ...]
    axis_types: tuple[str, ...]
    real_devices: tuple[Device, ...] | None = None

    def __post_init__(self) -> None:
        limits.require(self.size, limits.DEVICES, "devices", "Use a smaller mesh.")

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
    def roster(self) -> Roster:
        if self.real_devices:
            return Roster.of(self.real_devices)
        zeros = np.zeros(self.size, dtype=np.int8)
        return Roster(np.arange(self.size), zeros, zeros, (PLANNED,))

    @cached_property
    def positions(self) -> dict[Device, int]:
        return {device: position for position, device in enumerate(self.devices)}

    def __str__(self) -> str:
        axes = zip(self.axis_names, self.axis_sizes, self.axis_types, strict=True)
        text = ", ".join(f"{name}={size} ({kind})" for name, size, kind in axes)
        return printable(text) or "no axes"

    def __repr__(self) -> str:
        return f"DeviceMesh({self} on {self.roster})"


def factorings(devices: int, axes: int) -> Iterator[Shape]:
    """Every shape of that many axes and devices, the largest first axis first."""
    if axes <= 1:
        yield (devices,) * axes
        return
    for size in reversed(divisors(devices)):
        for rest in factorings(devices // size, axes - 1):
            yield (size, *rest)


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
