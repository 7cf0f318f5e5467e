"""Stopping a dry run from another thread.

Python has no safe way to end a thread, and a trace runs the user's code. So work that can be
stopped gets a thread of its own, and Stop abandons it: it runs on, and its result is dropped.
Such work must hold no lock that later work needs.
"""

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

POLL_SECONDS = 0.1  # Chosen so that Stop feels immediate.

T = TypeVar("T")
_IS_ABANDONED: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "is_abandoned", default=None
)
_abandoned = 0


class Stopped(Exception):
    """A dry run's `stop` event was set."""


def check(stop: threading.Event | None) -> None:
    """Raise `Stopped` if `stop` is set."""
    if stop and stop.is_set():
        raise Stopped


def unless_stopped(work: Callable[[], T], stop: threading.Event | None) -> T:
    """The result of `work()`. Once `stop` is set, this abandons it and raises `Stopped`."""
    global _abandoned
    if stop is None:
        return work()
    check(stop)
    future: Future[T] = Future()
    is_abandoned = threading.Event()  # The caller may clear `stop`, to use it again.

    def run() -> None:
        _IS_ABANDONED.set(is_abandoned)
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, unlike an executor's thread, does not keep Python from exiting.
    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    try:
        while not wait([future], POLL_SECONDS).done:
            check(stop)
    except BaseException:
        is_abandoned.set()
        _abandoned += 1
        raise
    return future.result()


def end_if_abandoned() -> None:
    """For long work to call between its stages."""
    check(_IS_ABANDONED.get())


def times_abandoned() -> int:
    """How often work has been abandoned in this process."""
    return _abandoned


class cached_property(functools.cached_property[T], Generic[T]):
    """For a property that traces. In Python 3.11, all instances share one lock while it runs."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.attrname, self.func(instance))
