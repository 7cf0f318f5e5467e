"""How records show themselves, through one table of renderers that `figures/renderers.py` fills.

Records lie below figures, so they reach their text and pictures only through this table.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxviz.text import printable

# JupyterLab reopens a plotly figure as a saved picture, whose labels cannot follow the theme, and
# draws it again only when the pointer enters. This output, put after a figure, does that at once.
_REDRAW = """<style class="jv-redraw">
.jp-OutputArea-child:has(> * > .jv-redraw) {display: none}</style>
<script>document.currentScript.closest(".jp-OutputArea-child")?.previousElementSibling
?.querySelector(".plot-img[src]")?.dispatchEvent(new Event("mouseenter"))</script>"""


@dataclass(frozen=True)
class Renderer:
    """One row of the table: all the ways to show one kind of record. Each is a function of it.

    Attributes:
        text: What `str()` gives.
        card: The HTML that a notebook shows, with its style sheet.
        figures: The figures by name. One that has nothing to draw returns None.
        usual_figures: The names of those that a notebook shows unasked. By default, all.
        long_text: What `jaxviz show` prints, if that is more than `text`.
        page: The HTML sections that `jaxviz show --html` writes, for a record that it can open.
    """

    text: Callable[[Any], str]
    card: Callable[[Any], str] | None = None
    figures: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    usual_figures: Callable[[Any], Iterable[str]] | None = None
    long_text: Callable[[Any], str] | None = None
    page: Callable[[Any], Iterable[str]] | None = None


RENDERERS: dict[type, Renderer] = {object: Renderer(text=object.__repr__)}
# For each package outside the core, a function that imports its figures and gives its rows.
LAZY_RENDERERS: dict[str, Callable[[], Mapping[type, Renderer]]] = {}


def renderer_of(record: object) -> Renderer:
    """The row of the record's class, or of its nearest base class that has one."""
    for kind in type(record).__mro__:
        for package, load_rows in LAZY_RENDERERS.items():
            if kind not in RENDERERS and kind.__module__.startswith(package):
                RENDERERS.update(load_rows())
    return next(RENDERERS[kind] for kind in type(record).__mro__ if kind in RENDERERS)


def pictures(record: object, *names: str) -> list[Any]:
    """The record's figures of these names, or else its usual ones."""
    renderer = renderer_of(record)
    if not names:
        names = tuple(
            renderer.usual_figures(record) if renderer.usual_figures else renderer.figures
        )
    drawn = [renderer.figures[name](record) for name in names]
    return [figure for figure in drawn if figure is not None]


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
        return printable(renderer_of(self).text(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        bundle = {"text/plain": str(self)}
        if card := renderer_of(self).card:
            bundle["text/html"] = card(self)
        return bundle


class Drawn(Shown):
    """A record that a notebook shows as one figure."""

    __slots__ = ()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        [figure] = pictures(self)
        return {"text/plain": str(self), **figure._repr_mimebundle_()}

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        redraw_figure_on_reopening()


class Illustrated(Shown):
    """A result that a notebook shows as a card, followed by its figures."""

    __slots__ = ()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._repr_mimebundle_(), raw=True)
        display_in_kernel(*pictures(self))
