"""Rows of stacked bars, each with a label before it and its figures after it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxviz.figures import theme
from jaxviz.figures.theme import escape

_NO_BREAK = "\N{NO-BREAK SPACE}"  # Plotly drops other spaces at the ends, and joins runs of them.
_THICKNESS = (0.75, 0.75, 0.4)  # By level.


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]
    summary: str
    alert: bool = False
    level: int = 0  # In a list of groups, 1 for a group and 2 for a part of the group above.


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
    row_height: int = 26,
    label_width: int = 44,
) -> theme.Drawing:
    """`describe` words a value for the hover label. Parts stack in the order of `colours`.

    Bars are cut off at `end`.
    """
    used = {name: c for name, c in colours.items() if any(bar.parts.get(name) for bar in bars)}
    lines = [*lines, theme.legend(used)] if used else lines
    labels = [theme.clip(bar.label, label_width) for bar in bars]
    labels = [label.ljust(max(map(len, labels))) for label in labels]  # Flush left.
    summaries = [("▲ " if bar.alert else "") + bar.summary for bar in bars]
    top = theme.heading_height(lines)
    frame = theme.base_frame(
        lines,
        row_height * max(len(bars), 1),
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
        "meta": {"top": top, "rowHeight": row_height},
        "xaxis": theme.axis((0, longest * 1.01)),
        "yaxis": theme.axis(
            rows, list(map(_markup, bars, labels)), tickfont=font, ticklabelstandoff=4
        ),
        "annotations": [
            theme.note(_markup(bar, text, bar.alert), 1, row, **after_bar)
            for row, (bar, text) in enumerate(zip(bars, summaries, strict=True))
        ],
        "shapes": [],
    }
    if limit:
        at, line = limit.value, {"color": theme.ALERT, "width": 2, "dash": "dot"}
        frame["shapes"].append(theme.box((at, at), (0, 1), type="line", yref="paper", line=line))
        place = {"xanchor": "left" if at < longest / 2 else "right", "yanchor": "top"}
        frame["annotations"].append(theme.note(escape(limit.label), at, 0, yref="paper", **place))
    frame["shapes"] += outline(selected)
    traces = []
    for name, colour in used.items():
        trace = stacked_part(name, colour, bars, describe)
        widths = [_THICKNESS[bar.level] for bar in bars]
        traces.append(trace | {"y": list(range(len(bars))), "width": widths})
    return {"data": traces, "layout": frame}


def stacked_part(
    name: str, colour: str, bars: Sequence[Bar], describe: Callable[[float], str]
) -> theme.Drawing:
    amounts = [bar.parts.get(name, 0) for bar in bars]
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": amounts,
        "marker": {"color": colour, "line": {"width": 0}},
        "customdata": [
            f"{escape(bar.label)}<br>{name}: {describe(x)}"
            for bar, x in zip(bars, amounts, strict=True)
        ],
        "hovertemplate": "%{customdata}<extra></extra>",
    }


def outline(row: int | None) -> list[theme.Drawing]:
    """The shapes that mark a row as selected."""
    if row is None:
        return []
    line = {"color": theme.SELECTED, "width": 2}
    return [theme.box((0, 1), (row - 0.48, row + 0.48), xref="paper", line=line)]


def _markup(bar: Bar, text: str, is_faulty: bool = False) -> str:
    markup = theme.marked(
        re.sub(r"\A +| {2,}| \Z", lambda run: _NO_BREAK * len(run[0]), text), is_faulty
    )
    return f"<b>{markup}</b>" if bar.level == 1 else markup
