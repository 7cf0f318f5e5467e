"""The one hook through which records show themselves; `figures` registers the pictures."""

from functools import singledispatch
from typing import Any


@singledispatch
def mimebundle(record: object) -> dict[str, Any]:
    return {}


@singledispatch
def picture(result: object, *view: str) -> Any:
    """The figure that goes with a result, if it has one."""
    return None


class Shown:
    """A picture at the end of a notebook cell, and `str(self)` in a terminal."""

    __slots__ = ()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/plain": str(self), **mimebundle(self)}


class Illustrated(Shown):
    """A result that a notebook shows as text, followed by its figures."""

    __slots__ = ()

    def _figures(self) -> list[Any]:
        return [] if (figure := picture(self)) is None else [figure]

    def _ipython_display_(self) -> None:
        from IPython import get_ipython
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        if hasattr(get_ipython(), "kernel"):
            display(*self._figures())
