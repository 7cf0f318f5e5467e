"""Ending a dry run from another thread."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.1


class Stopped(Exception):
    """A dry run's `stop` event was set."""


def check(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise Stopped


@contextmanager
def interruptible(stop: threading.Event | None) -> Iterator[None]:
    """Raise `Stopped` in this thread once `stop` is set, as Ctrl+C would. A trace can be long."""
    if stop is None:
        yield
        return
    check(stop)
    thread, is_over, lock = threading.get_ident(), threading.Event(), threading.Lock()

    def watch() -> None:
        while not is_over.wait(POLL_SECONDS):
            with lock:
                if stop.is_set() and not is_over.is_set():
                    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                    raise_in(ctypes.c_ulong(thread), ctypes.py_object(Stopped))
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            is_over.set()
