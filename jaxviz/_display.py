"""The one hook through which records show themselves; `figures` registers the pictures."""

from functools import singledispatch
from typing import Any


@singledispatch
def mimebundle(record: object) -> dict[str, Any]:
    return {}


@singledispatch
def picture(report: object) -> Any:
    """The figure that goes with a report's findings, if it has one."""
    return None


class Shown:
    """A picture at the end of a notebook cell, and `str(self)` in a terminal."""

    __slots__ = ()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/plain": str(self), **mimebundle(self)}
