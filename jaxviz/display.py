"""How records show themselves. `figures/hooks.py` registers their words and pictures here."""

from functools import singledispatch
from typing import Any

from jaxviz.text import printable

# JupyterLab reopens a plotly figure as a saved picture, whose labels cannot follow the theme, and
# draws it again only when the pointer enters. This output, put after a figure, does that at once.
_REDRAW = """<style class="jv-redraw">
.jp-OutputArea-child:has(> * > .jv-redraw) {display: none}</style>
<script>document.currentScript.closest(".jp-OutputArea-child")?.previousElementSibling
?.querySelector(".plot-img[src]")?.dispatchEvent(new Event("mouseenter"))</script>"""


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


def display_in_kernel(*outputs: Any, raw: bool = False) -> None:
    """A terminal is spared what only a notebook can show."""
    from IPython import get_ipython
    from IPython.display import display

    if hasattr(get_ipython(), "kernel"):
        display(*outputs, raw=raw)


def redraw_figure_on_reopening() -> None:
    display_in_kernel({"text/html": _REDRAW, "text/plain": ""}, raw=True)


class Shown:
    """A picture at the end of a notebook cell, and text in a terminal."""

    __slots__ = ()

    def __repr__(self) -> str:
        return printable(wording(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/plain": str(self), **mimebundle(self)}


class Drawn(Shown):
    """A record that a notebook shows as one figure."""

    __slots__ = ()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        redraw_figure_on_reopening()


class Illustrated(Shown):
    """A result that a notebook shows as text, followed by its figures."""

    __slots__ = ()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        display_in_kernel(*pictures(self))
