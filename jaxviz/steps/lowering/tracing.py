"""Tracing a user's code for a mesh that is not there, and leaving nothing changed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxviz._jax_internals import outside_state, shard_map_mesh
from jaxviz.hardware import machine
from jaxviz.hardware.accelerators import Hardware
from jaxviz.steps import stopping
from jaxviz.steps.lowering import stand_ins

# A mesh of CPU devices that pose as the planned hardware.
#
# Real models read `mesh.devices` to choose between a fused kernel and a fallback for the CPU. They
# must take the branch that they would on the hardware. JAX itself is given the CPU devices.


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


# JAX keeps a jitted function's trace by this value too, so a real call never gets a dry run's.
_TRACED_WITH = jax.make_user_context()


def stand_in_devices(number: int) -> list[Any]:
    """CPU devices to trace for. With too few, one is listed many times, and nothing can be run."""
    machine.attached()
    cpus = jax.local_devices(backend="cpu")
    return cpus[:number] if number <= len(cpus) else cpus[:1] * number


@contextmanager
def isolated(
    logical_axes: Sequence[tuple[str, Any]] = (), hardware: Hardware | None = None
) -> Iterator[None]:
    """The setting in which a step is built and traced. All of it holds for this thread alone."""
    with ExitStack() as stack:
        rules: Sequence[Any] = ()
        if spmd := sys.modules.get("flax.core.spmd"):
            # The plan's rules replace those that are set for the same names.
            names = {name for name, _ in logical_axes}
            others = [rule for rule in spmd.get_logical_axis_rules() or () if rule[0] not in names]
            rules = (*logical_axes, *others)
            stack.enter_context(spmd.logical_axis_rules(rules))
        # JAX makes a thread wait for a trace with the same key that another has begun. The count
        # keeps a dry run from waiting for one that Stop has abandoned.
        key = (repr(rules), hardware and hardware.name, stopping.times_abandoned())
        stack.enter_context(_TRACED_WITH(key))
        stack.enter_context(shard_map_mesh.following_context())
        stack.enter_context(outside_state.objects_kept())
        stack.enter_context(stand_ins.cudnn_assumed())
        stack.enter_context(posing_as(hardware))
        yield
