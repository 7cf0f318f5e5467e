"""The look that all figures share: colours, fonts, the `Figure` class, and pieces of a layout."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
import plotly.io as pio

from jaxviz.display import redraw_figure_on_reopening
from jaxviz.text import printable

# Figures are built as plain dicts, which the explorer sends without plotly's validation.
Drawing = dict[str, Any]

# The background is transparent, so ink must read on white and on black. In a notebook,
# `with_page_ink` swaps this grey for the theme's own text colour.
INK = "#777777"
INK_ON_FILL = "#111111"
ALERT = "#E5401C"
SELECTED = "#1E88E5"
EMPTY = "rgba(128,128,128,0.10)"
WHOLE = "rgba(128,128,128,0.32)"
AMBER = "#FFA000"
CLEAR = "rgba(0,0,0,0)"
BLUE, TEAL, YELLOW, PLUM, GREY = "#5B9FE3", "#7FDCC8", "#F2B632", "#B0508F", "#969696"
# Paul Tol's "light" scheme with lilac for its grey. Shards are labelled, so colour only helps.
TILE_COLOURS = (
    "#77AADD",
    "#EE8866",
    "#EEDD88",
    "#FFAABB",
    "#99DDFF",
    "#44BB99",
    "#BBCC33",
    "#C9B3E6",
)

SANS = "Helvetica, Arial, 'Liberation Sans', sans-serif"
MONO = "Menlo, Consolas, 'DejaVu Sans Mono', monospace"
LINE_HEIGHT = 16
CONFIG = {
    # JupyterLab resizes figures itself, and a responsive one can collapse when it does.
    "responsive": False,
    "displaylogo": False,
    "showSendToCloud": False,
    "typesetMath": False,
    "modeBarButtons": [["toImage"]],
}


class Figure(go.Figure):
    """A plotly figure that shows itself as wide as the cell, with no upload button."""

    def show(self, *args: Any, **kwargs: Any) -> None:
        pio.show(with_page_ink(self.to_dict()), *args, **{"validate": False} | _configured(kwargs))

    def to_html(self, *args: Any, **kwargs: Any) -> str:
        return super().to_html(*args, **_configured(kwargs, responsive=True))

    def write_html(self, *args: Any, **kwargs: Any) -> None:
        super().write_html(*args, **_configured(kwargs, responsive=True))

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return go.Figure(with_page_ink(self.to_dict()))._repr_mimebundle_(
            *args, **_configured(kwargs)
        )

    def _ipython_display_(self) -> None:
        self.show()
        redraw_figure_on_reopening()


def with_page_ink(drawing: Drawing) -> Drawing:
    """Put labels in the notebook theme's own text colour, also where no style sheet is loaded.

    Plotly refuses a CSS variable as a font's colour, but passes it on inside a tag.
    """

    def inked(markup: str) -> str:
        return coloured(markup, f"var(--jp-content-font-color1, {INK})") if markup else ""

    frame = drawing["layout"]
    for labelled in (frame.get("title", {}), *frame.get("annotations", ())):
        labelled["text"] = inked(labelled.get("text", ""))
    for name, part in frame.items():
        if name.startswith(("xaxis", "yaxis")) and "ticktext" in part:
            part["ticktext"] = list(map(inked, part["ticktext"]))
    for trace in drawing["data"]:
        if trace.get("textfont", {}).get("color") == INK:
            trace["text"] = list(map(inked, trace["text"]))
    return drawing


def _configured(kwargs: dict[str, Any], **defaults: bool) -> dict[str, Any]:
    return {**kwargs, "config": {**CONFIG, **defaults, **(kwargs.get("config") or {})}}


def escape(text: str) -> str:
    """Plotly reads tags, and typesets what lies between dollar signs."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def coloured(markup: str, colour: str) -> str:
    return f'<span style="color:{colour}">{markup}</span>'


def marked(text: str, is_faulty: bool) -> str:
    """Escaped text, which is red if faulty."""
    return coloured(escape(text), ALERT) if is_faulty else escape(text)


def note(markup: str, x: float, y: float, **more: Any) -> Drawing:
    """A plotly annotation without its arrow."""
    return {"text": markup, "x": x, "y": y, "showarrow": False, **more}


def mono_width(texts: Sequence[str], font_size: int) -> int:
    """The pixels of margin that the longest text needs in a monospaced font."""
    character = 0.61 * font_size  # These fonts are about 0.6 em wide.
    return round(14 + character * max(map(len, texts), default=0))


def wrapped(text: str, width: int) -> list[str]:
    return [escape(line) for line in textwrap.wrap(text, width, max_lines=4, placeholder=" …")]


def heading(title: str, facts: Sequence[str], width: int) -> list[str]:
    """Lines of markup: a bold title and plain facts, wrapped at `width` characters."""
    lines = [f"<b>{line}</b>" for line in wrapped(title, width - 6)]
    return lines + [line for fact in facts for line in wrapped(fact, width)]


def legend(colours: Mapping[str, str]) -> str:
    return "   ".join(f"{coloured('■', colour)} {name}" for name, colour in colours.items())


def heading_height(lines: Sequence[str]) -> int:
    return LINE_HEIGHT * len(lines) + 14


def base_frame(lines: Sequence[str], height: int, **margin: int) -> Drawing:
    """A layout headed by `lines` of markup, whose plot area is `height` pixels tall."""
    return {
        "template": {},  # Or plotly adds its own, which is half the figure's size.
        "title": {
            "text": " <br>".join(lines),
            "font": {"size": 12},
            "x": 0,
            "y": 1,
            "xanchor": "left",
            "yanchor": "top",
            "pad": {"l": 4, "t": 18 if len(lines) > 1 else 8},
        },
        "font": {"family": SANS, "size": 11, "color": INK},
        "height": height + margin["t"] + margin["b"],
        "margin": {**margin, "autoexpand": False},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "hoverlabel": {"bgcolor": "#263238", "font": {"color": "#FFFFFF"}, "align": "left"},
        "hovermode": "closest",
        "dragmode": False,
        "showlegend": False,
    }


def words_only(title: str, fact: str) -> Drawing:
    """A heading alone, where there is nothing to draw."""
    lines = heading(title, [fact], 120)
    frame = base_frame(lines, 10, t=heading_height(lines), b=0, l=0, r=0)
    return {"data": [], "layout": frame | {"xaxis": axis((0, 1)), "yaxis": axis((0, 1))}}


def axis(span: Sequence[float], labels: Sequence[str] = (), **more: Any) -> Drawing:
    """Integer coordinates with tick text: category axes merge equal labels and parse dates."""
    return {
        "type": "linear",
        "range": list(span),
        "tickmode": "array",
        "tickvals": list(range(len(labels))),
        "ticktext": list(labels),
        "showticklabels": bool(labels),
        "tickangle": 0,
        "ticks": "",
        "ticklabeloverflow": "allow",
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
        **more,
    }


def heatmap(codes: Sequence[Sequence[int | None]], colours: Sequence[str], **more: Any) -> Drawing:
    """A heatmap in which code i has colour i, and None is left blank."""
    steps = len(colours)
    scale = []
    for code, colour in enumerate(colours):
        scale += [[code / steps, colour], [(code + 1) / steps, colour]]
    return {
        "type": "heatmap",
        "z": codes,
        "zmin": -0.5,
        "zmax": steps - 0.5,
        "colorscale": scale,
        "showscale": False,
        "hoverongaps": False,
        "xgap": 2,
        "ygap": 2,
        **more,
    }


def faded(colour: str) -> str:
    """A "#RRGGBB" colour, made translucent."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},0.4)"


def muted(colour: str) -> str:
    """Most of the way to a light grey, and still opaque, so that it reads in both themes."""
    return "#" + bytes(round(0.35 * part + 0.65 * 205) for part in bytes.fromhex(colour[1:])).hex()


def box(x: Sequence[float], y: Sequence[float], **more: Any) -> Drawing:
    return {"type": "rect", "x0": x[0], "x1": x[1], "y0": y[0], "y1": y[1], **more}
