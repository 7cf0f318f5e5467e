"""Rows of stacked bars, each with a label before it and its figures after it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxviz.figures import theme
from jaxviz.figures.theme import escape

_ROW_HEIGHT = 26


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]
    summary: str
    alert: bool = False


class Limit(NamedTuple):
    value: float
    label: str


def draw_bars(
    lines: Sequence[str],
    bars: Sequence[Bar],
    colours: Mapping[str, str],
    describe: Callable[[float], str],
    *,
    limit: Limit | None = None,
    selected: int | None = None,
    end: float = math.inf,
) -> theme.Drawing:
    """`describe` words a value for the hover label. Parts stack in the order of `colours`.

    Bars are cut off at `end`.
    """
    used = {name: c for name, c in colours.items() if any(bar.parts.get(name) for bar in bars)}
    lines = [*lines, theme.legend(used)] if used else lines
    labels = [theme.clip(bar.label, 44) for bar in bars]
    labels = [x.ljust(max(map(len, labels)), "\N{NO-BREAK SPACE}") for x in labels]  # Flush left.
    summaries = [("▲ " if bar.alert else "") + bar.summary for bar in bars]
    top = theme.heading_height(lines)
    frame = theme.base_frame(
        lines,
        _ROW_HEIGHT * max(len(bars), 1),
        t=top,
        b=22 if limit else 6,
        l=theme.mono_width(labels, 11),
        r=theme.mono_width(summaries, 11),
    )
    longest = max([sum(bar.parts.values()) for bar in bars] + [limit.value if limit else 0])
    longest = min(longest, end) or 1
    rows, font = (len(bars) - 0.5, -0.5), {"family": theme.MONO}
    after_bar = {"xref": "paper", "xanchor": "left", "xshift": 4, "font": font}
    frame |= {
        "barmode": "stack",
        "bargap": 0.25,
        "meta": {"top": top, "rowHeight": _ROW_HEIGHT},
        "xaxis": theme.axis((0, longest * 1.01)),
        "yaxis": theme.axis(rows, list(map(escape, labels)), tickfont=font, ticklabelstandoff=4),
        "annotations": [
            theme.note(theme.marked(text, bar.alert), 1, row, **after_bar)
            for row, (bar, text) in enumerate(zip(bars, summaries, strict=True))
        ],
        "shapes": [],
    }
    if limit:
        at, line = limit.value, {"color": theme.ALERT, "width": 2, "dash": "dot"}
        frame["shapes"].append(theme.box((at, at), (0, 1), type="line", yref="paper", line=line))
        place = {"xanchor": "left" if at < longest / 2 else "right", "yanchor": "top"}
        frame["annotations"].append(theme.note(escape(limit.label), at, 0, yref="paper", **place))
    if selected is not None:
        span, line = (selected - 0.48, selected + 0.48), {"color": theme.SELECTED, "width": 2}
        frame["shapes"].append(theme.box((0, 1), span, xref="paper", line=line))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": list(range(len(bars))),
            "x": [bar.parts.get(name, 0) for bar in bars],
            "marker": {"color": colour, "line": {"width": 0}},
            "customdata": [
                f"{escape(bar.label)}<br>{name}: {describe(bar.parts.get(name, 0))}" for bar in bars
            ],
            "hovertemplate": "%{customdata}<extra></extra>",
        }
        for name, colour in used.items()
    ]
    return {"data": traces, "layout": frame}
