"""Replacing a part of JAX or Flax for one thread, while every other thread keeps the original.

The explorer compiles in the background, beside the user's own calls. An ordinary patch, such as
`mock.patch` or `warnings.catch_warnings`, would change those calls too.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jax.extend import source_info_util

# Or JAX would take a hook's frame for the user's, and name this file as an operation's source.
source_info_util.register_exclusion(__file__)

_LOCK = threading.Lock()


class _Hook:
    """Stands where a function, a module or a slot stood, and acts as each thread's own value."""

    def __init__(self, original: Any, is_inherited: bool) -> None:
        self.original, self.is_inherited = original, is_inherited
        self.by_thread: dict[int, Any] = {}

    def _value(self) -> Any:
        return self.by_thread.get(threading.get_ident(), self.original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value(), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._value().__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        self._value().__set__(instance, value)


@contextmanager
def replaced(owner: Any, name: str, replacing: Callable[[Any], Any]) -> Iterator[None]:
    """In this thread, `owner.name` is `replacing(original)`. Of nested uses, the outermost holds.

    The original is put back when the last thread leaves.
    """
    thread = threading.get_ident()
    with _LOCK:
        hook = vars(owner).get(name)
        if not isinstance(hook, _Hook):
            hook = _Hook(getattr(owner, name), is_inherited=name not in vars(owner))
            setattr(owner, name, hook)
        is_nested = thread in hook.by_thread
        if not is_nested:
            hook.by_thread[thread] = replacing(hook.original)
    try:
        yield
    finally:
        with _LOCK:
            if not is_nested:
                del hook.by_thread[thread]
            if not hook.by_thread and vars(owner).get(name) is hook:
                if hook.is_inherited:
                    delattr(owner, name)
                else:
                    setattr(owner, name, hook.original)
