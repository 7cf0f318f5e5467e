"""Letting a `shard_map` without `mesh=` follow each dry run's mesh, unseen by its real calls.

Up to JAX 0.12.1, every call of a `shard_map` begins with

    nonlocal mesh, axis_names
    mesh, axis_names = _shmap_checks(mesh, axis_names, ...)

So it keeps the first mesh that it meets and refuses any other: a dry run would spoil it for real
calls, and the other way round. We wrap `_shmap_checks`. What it returns to a dry run carries what
the closure held before, and the next call starts from that. The wrapper therefore stays for the
life of the process. A JAX that does not write to the closure is left alone.
"""

import dis
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from jaxviz._jax_internals import hooks

_LOCK = threading.Lock()
_TRACING: set[int] = set()  # The threads that are in a dry run.
_WAITING: set[int] = set()  # The threads that are in `_take_turn`.
_RETRY_SECONDS = 0.0005


class _DryRunAxes(frozenset):
    """The axis names that a dry run leaves in a closure. `before` is what real calls left there."""

    before: tuple[Any, Any]


@contextmanager
def following_context() -> Iterator[None]:
    """In this thread, a `shard_map` without `mesh=` takes the mesh that is set."""
    thread = threading.get_ident()
    with _LOCK:
        _wrap_checks()
    is_nested = thread in _TRACING
    _TRACING.add(thread)
    try:
        yield
    finally:
        if not is_nested:
            _TRACING.discard(thread)


@cache
def _wrap_checks() -> None:
    from jax._src import shard_map

    module: Any = shard_map
    if code := _writer_of_mesh(inspect.unwrap(module._shard_map).__code__):  # noqa: SLF001
        module._shmap_checks = partial(_checks, module._shmap_checks, code)  # noqa: SLF001


def _writer_of_mesh(outer: CodeType) -> CodeType | None:
    """The inner function that assigns to a nonlocal `mesh`, if this JAX has one."""
    for code in outer.co_consts:
        if isinstance(code, CodeType) and "mesh" in code.co_freevars:
            for instruction in dis.get_instructions(code):
                if (instruction.opname, instruction.argval) == ("STORE_DEREF", "mesh"):
                    return code
    return None


def _checks(original: Callable[..., Any], code: CodeType, mesh: Any, axes: Any, *rest: Any) -> Any:
    if isinstance(axes, _DryRunAxes):
        mesh, axes = axes.before
    if _TRACING and not isinstance(mesh, Mesh):
        _take_turn(code)
    # The mesh that `jax.set_mesh` leaves is abstract, yet knows its kind of device.
    is_remembered = isinstance(mesh, AbstractMesh) and mesh.abstract_device is not None
    if threading.get_ident() not in _TRACING or not (mesh is None or is_remembered):
        return original(mesh, axes, *rest)
    has_all_axes = is_remembered and axes == frozenset(mesh.axis_names)
    planned, names = original(None, frozenset() if has_all_axes else axes, *rest)
    marked = _DryRunAxes(names)
    marked.before = (mesh, axes)
    return planned, marked


def _take_turn(code: CodeType) -> None:
    """Wait until no other thread is between `_shmap_checks` and the primitive's `bind`.

    Over those few lines a call reads its mesh back from the closure, so nobody may write another.
    A lock cannot span them, since JAX may raise there and nothing of ours would release it. The
    threads' stacks always tell. The body runs inside `bind`, so a slow trace holds up no one.
    """
    thread = threading.get_ident()
    _WAITING.add(thread)
    with _LOCK:
        try:
            while any(
                other not in _WAITING and _is_before_bind(frame, code)
                for other, frame in sys._current_frames().items()  # noqa: SLF001
            ):
                time.sleep(_RETRY_SECONDS)
        finally:
            _WAITING.discard(thread)


def _is_before_bind(frame: FrameType | None, code: CodeType) -> bool:
    """Whether the innermost `shard_map` call on this stack is anywhere but in `bind`."""
    is_binding = False
    while frame is not None:
        if frame.f_code is code:
            return not is_binding
        is_binding = frame.f_code.co_name == "bind" or frame.f_globals is vars(hooks)
        frame = frame.f_back
    return False
