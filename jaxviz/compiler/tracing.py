"""Running a user's code for a mesh that is not there, and leaving nothing changed."""

import gc
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxviz.compiler import posing, stand_ins
from jaxviz.hardware import machine
from jaxviz.hardware.accelerators import Hardware

_ONE_AT_A_TIME = threading.RLock()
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
    """The setting in which a step is built and traced."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        rules: Sequence[Any] = ()
        if spmd := sys.modules.get("flax.core.spmd"):
            # The plan's rules replace those that are set for the same names.
            names = {name for name, _ in logical_axes}
            others = [rule for rule in spmd.get_logical_axis_rules() or () if rule[0] not in names]
            rules = (*logical_axes, *others)
            stack.enter_context(spmd.logical_axis_rules(rules))
        stack.enter_context(_TRACED_WITH((repr(rules), hardware and hardware.name)))
        stack.enter_context(_shard_maps_unbound())
        stack.enter_context(stand_ins.cudnn_assumed())
        stack.enter_context(posing.posing_as(hardware))
        yield


@contextmanager
def _shard_maps_unbound() -> Iterator[None]:
    """A `shard_map` without `mesh=` keeps the first mesh that it meets, and refuses any other.

    So each forgets its mesh for now, and has what it had before once the trace is over.
    """
    before = {}
    for function, mesh, axes in _shard_maps():
        before[function] = (mesh.cell_contents, axes.cell_contents)
        if _is_remembered(mesh.cell_contents):
            _unbind(mesh, axes)
    try:
        yield
    finally:
        for function, mesh, axes in _shard_maps():
            if function in before:
                mesh.cell_contents, axes.cell_contents = before[function]
            elif _is_remembered(mesh.cell_contents):  # It was made just now, and may be kept.
                _unbind(mesh, axes)


def _is_remembered(mesh: Any) -> bool:
    """The mesh that `jax.set_mesh` leaves is abstract, yet knows its kind of device."""
    return isinstance(mesh, AbstractMesh) and mesh.abstract_device is not None


def _unbind(mesh: CellType, axes: CellType) -> None:
    if axes.cell_contents == frozenset(mesh.cell_contents.axis_names):
        axes.cell_contents = frozenset()
    mesh.cell_contents = None


def _shard_maps() -> Iterator[tuple[FunctionType, CellType, CellType]]:
    """Every function that `jax.shard_map` has made, with the cells that hold its mesh and axes."""
    code = _shard_map_code()
    for function in gc.get_referrers(code):
        if isinstance(function, FunctionType) and function.__code__ is code:
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            yield function, cells["mesh"], cells["axis_names"]


@cache
def _shard_map_code() -> CodeType:
    function: Any = jax.shard_map(abs, in_specs=PartitionSpec(), out_specs=PartitionSpec())
    while "mesh" not in function.__code__.co_freevars:  # It lies under JAX's own decorators.
        cells = (cell.cell_contents for cell in function.__closure__)
        function = next(value for value in cells if isinstance(value, FunctionType))
    return function.__code__
