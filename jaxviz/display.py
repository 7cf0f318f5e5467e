"""How records show themselves. `figures/hooks.py` registers their words and pictures here."""

from functools import singledispatch
from typing import Any

from jaxviz.text import printable


@singledispatch
def wording(record: object) -> str:
    return object.__repr__(record)


@singledispatch
def mimebundle(record: object) -> dict[str, Any]:
    return {}


@singledispatch
def pictures(result: object, *views: str) -> list[Any]:
    """The figures that go with a result: all of them, or those of the named views."""
    return []


class Shown:
    """A picture at the end of a notebook cell, and text in a terminal."""

    __slots__ = ()

    def __repr__(self) -> str:
        return printable(wording(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/plain": str(self), **mimebundle(self)}


class Illustrated(Shown):
    """A result that a notebook shows as text, followed by its figures."""

    __slots__ = ()

    def _ipython_display_(self) -> None:
        from IPython import get_ipython
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        if hasattr(get_ipython(), "kernel"):
            display(*pictures(self))
