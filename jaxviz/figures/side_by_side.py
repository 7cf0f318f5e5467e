"""The shards of a few arrays in a row, each under a heading of the caller's choice.

It writes no spec or size of its own, so that a picture can pose a question.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxviz.figures import theme
from jaxviz.figures.layout import draw_tiles
from jaxviz.placement.records import Leaf

_GAP = 0.09  # Of the width: room for the next panel's row labels.
_HEIGHT = 176


class Panel(NamedTuple):
    """One array and its heading. The shards at the `marked` mesh positions get a cross."""

    leaf: Leaf
    title: str
    fact: str = ""
    marked: Sequence[int] = ()


def draw_side_by_side(panels: Sequence[Panel], caption: str, title: str = "") -> theme.Drawing:
    # A lone panel keeps its half, so that it stays put when a second one joins it.
    slots = max(2, len(panels))
    step = (1 + _GAP) / slots
    headings = [theme.heading(panel.title, [panel.fact], 120 // slots) for panel in panels]
    lines = theme.heading(title, [caption], 120)
    top = theme.heading_height([*lines, *max(headings, key=len)])
    drawings = [draw_tiles(panel.leaf, panel.marked) for panel in panels]
    margins = [drawing["layout"]["margin"] for drawing in drawings]
    bottom, left = max(40, *(margin["b"] for margin in margins)), max(50, margins[0]["l"])
    frame = theme.base_frame(lines, _HEIGHT, t=top, b=bottom, l=left, r=6)
    frame["annotations"] = []
    data = []
    for index, (drawing, heading) in enumerate(zip(drawings, headings, strict=True)):
        own, suffix = drawing["layout"], str(index + 1) if index else ""
        x, y = f"x{suffix}", f"y{suffix}"
        domain = [index * step, min(1, (index + 1) * step - _GAP)]
        data += [trace | {"xaxis": x, "yaxis": y} for trace in drawing["data"]]
        frame[f"xaxis{suffix}"] = own["xaxis"] | {"domain": domain, "anchor": y}
        frame[f"yaxis{suffix}"] = own["yaxis"] | {"anchor": x}
        place = {"x": domain[0], "y": 1, "xref": "paper", "yref": "paper"}
        anchors = {"xanchor": "left", "yanchor": "bottom", "align": "left", "showarrow": False}
        frame["annotations"].append({"text": "<br>".join(heading), **place, **anchors})
    return {"data": data, "layout": frame}
