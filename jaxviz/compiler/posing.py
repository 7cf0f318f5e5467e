"""A mesh of CPU devices that pose as the planned hardware.

Real models read `mesh.devices` to choose between a fused kernel and a fallback for the CPU. They
must take the branch that they would on the hardware. JAX itself is given the CPU devices.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxviz.hardware.accelerators import Hardware

# A mesh can outlive its dry run in a cache, so its devices pose only while this is set.
_HARDWARE: ContextVar[Hardware | None] = ContextVar("hardware", default=None)


def able_to_pose(mesh: Mesh) -> Mesh:
    """A mesh equal to `mesh`, whose devices follow `posing_as`."""
    copy = object.__new__(Mesh)  # Mesh(...) would return the object that real calls share.
    vars(copy).update(vars(mesh), devices=mesh.devices.view(_Grid))
    return copy


@contextmanager
def posing_as(hardware: Hardware | None) -> Iterator[None]:
    """Those devices give this hardware's `platform` and `device_kind` to the user's code."""
    token = _HARDWARE.set(hardware if hardware and hardware.platform != "cpu" else None)
    try:
        yield
    finally:
        _HARDWARE.reset(token)


class _Device:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        if name in ("platform", "device_kind") and (hardware := _shown_to_caller()):
            return hardware.platform if name == "platform" else hardware.name
        return getattr(self._device, name)


class _Grid(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if isinstance(found, np.ndarray) or not _shown_to_caller():
            return found
        return _Device(found)

    @property
    def flat(self) -> Any:
        devices = np.asarray(self).flat
        return np.array(list(map(_Device, devices))).flat if _shown_to_caller() else devices


def _shown_to_caller() -> Hardware | None:
    caller = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
    return None if caller.startswith(("jax.", "jaxviz.", "numpy.")) else _HARDWARE.get()
