"""A mesh of CPU devices that pose as the planned hardware.

Real models read `mesh.devices` to choose between a fused kernel and a fallback for the CPU. They
must take the branch that they would on the hardware. JAX itself is given the CPU devices.
"""

import sys
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxviz.hardware.accelerators import Hardware


def posing_as(hardware: Hardware | None, mesh: Mesh) -> Mesh:
    """A mesh equal to `mesh`, whose devices give the hardware's `platform` and `device_kind`."""
    if hardware is None or hardware.platform == "cpu":
        return mesh
    grid = mesh.devices.view(_Grid)
    grid.hardware = hardware
    posing = object.__new__(Mesh)  # Mesh(...) would return the object that real calls share.
    vars(posing).update(vars(mesh), devices=grid)
    return posing


class _Device:
    def __init__(self, device: Any, hardware: Hardware) -> None:
        self._device, self.platform, self.device_kind = device, hardware.platform, hardware.name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)


class _Grid(np.ndarray):
    hardware: Any

    def __array_finalize__(self, source: Any) -> None:
        self.hardware = getattr(source, "hardware", None)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if isinstance(found, np.ndarray) or _is_asked_by_jax():
            return found
        return _Device(found, self.hardware)

    @property
    def flat(self) -> Any:
        devices = np.asarray(self).flat
        if _is_asked_by_jax():
            return devices
        return np.array([_Device(device, self.hardware) for device in devices]).flat


def _is_asked_by_jax() -> bool:
    caller = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
    return caller.startswith(("jax.", "jaxviz.", "numpy."))
