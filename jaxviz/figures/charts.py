"""The two kinds of chart that most figures are built on: a grid of cells, and stacked bars."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxviz.figures import theme
from jaxviz.figures.theme import escape
from jaxviz.hardware.accelerators import Hardware

GAP = "⋯"
_SMALL_FONT = 10  # Text that would have to be smaller is wrapped, if its cell is tall enough.
GOOD, BAD = 4, 1  # Pale blue and orange among the shard colours.
_NO_BREAK = "\N{NO-BREAK SPACE}"  # Plotly drops other spaces at the ends, and joins runs of them.
_THICKNESS = (0.75, 0.75, 0.4)  # As a share of the row, for each `Bar.level`.


class Cell(NamedTuple):
    """`colour` is an index into `theme.TILE_COLOURS`, or None for grey."""

    colour: int | None
    text: str
    hover: Sequence[str]


class Side(NamedTuple):
    """The rows or the columns of a grid. Past `most` of them, the middle is left out."""

    length: int
    most: int
    label: Callable[[int], str]

    @property
    def shown(self) -> list[int | None]:
        """All indices, or the first ones, None for the gap, and the last."""
        if self.length <= self.most:
            return list(range(self.length))
        return [*range(self.most - 2), None, self.length - 1]

    @property
    def labels(self) -> list[str]:
        return [GAP if index is None else self.label(index) for index in self.shown]


def verdict_legend(good: str, bad: str) -> str:
    return theme.legend({good: theme.TILE_COLOURS[GOOD], bad: theme.TILE_COLOURS[BAD]})


def draw_grid(
    lines: list[str], down: Side, across: Side, cell: Callable[[int, int], Cell], compact: bool
) -> theme.Drawing:
    """A labelled grid under the heading `lines`. A compact one fits the explorer's side panel."""
    if down.length > down.most or across.length > across.most:
        lines = [*lines, f"{down.length:,} × {across.length:,} in all; {GAP} marks those left out."]
    gap = Cell(None, GAP, ["left out"])
    cells = [
        [gap if row is None or column is None else cell(row, column) for column in across.shown]
        for row in down.shown
    ]
    # Rows are tall while there are few, and then shrink to the height of their text.
    least_row, usual_height = (19, 130) if compact else (24, 260)
    height = max(least_row * len(cells), min(90 * len(cells), usual_height))
    frame = _grid_frame(lines, down, across, height, compact)
    return {"data": [_grid_cells(cells, height, compact)], "layout": frame}


def _grid_frame(
    lines: list[str], down: Side, across: Side, height: int, compact: bool
) -> theme.Drawing:
    """The axes, with margins for their labels at about 6 pixels a character."""
    row_labels = [theme.clip(label, 24 if compact else 60) for label in down.labels]
    column_labels = [theme.clip(label, 24) for label in across.labels]
    widest = max(map(len, column_labels))
    left, bottom, angle = 10 + 6 * max(map(len, row_labels)), 22, 0
    if len(column_labels) * (6 * widest + 6) > (230 if compact else 680):  # They would overlap.
        left, bottom, angle = max(left, 4 * widest), 14 + 5 * widest, -45
    frame = theme.base_frame(lines, height, t=theme.heading_height(lines), b=bottom, l=left, r=6)
    frame["xaxis"] = theme.axis(
        (-0.5, len(column_labels) - 0.5), list(map(escape, column_labels)), tickangle=angle
    )
    frame["yaxis"] = theme.axis((len(row_labels) - 0.5, -0.5), list(map(escape, row_labels)))
    return frame


def _grid_cells(cells: list[list[Cell]], height: int, compact: bool) -> theme.Drawing:
    """The font is fitted here. Left to fit the text itself, plotly measures every cell."""
    cell_width = (200 if compact else 680) / len(cells[0])
    room = 1.7 * cell_width  # Characters times font size, at about 0.6 em a character.
    texts = [[[c.text] for c in row] for row in cells]
    if _longest(texts) * _SMALL_FONT > room and height / len(cells) >= 2 * theme.LINE_HEIGHT:
        wrap = textwrap.TextWrapper(_longest(texts) // 2 + 3, break_long_words=False).wrap
        texts = [[wrap(c.text) for c in row] for row in cells]
    fitting_font = int(room / _longest(texts))
    grey = len(theme.TILE_COLOURS)
    return theme.heatmap(
        [[grey if c.colour is None else c.colour % grey for c in row] for row in cells],
        [*theme.TILE_COLOURS, "#CCCCCC"],
        text=[["<br>".join(map(escape, text)) for text in row] for row in texts],
        texttemplate="%{text}",
        textfont={"color": theme.INK_ON_FILL, "size": max(7, min(12, fitting_font))},
        customdata=[["<br>".join(map(escape, c.hover)) for c in row] for row in cells],
        hovertemplate="%{customdata}<extra></extra>",
        xgap=3,
        ygap=3,
    )


def _longest(texts: list[list[list[str]]]) -> int:
    return max(1, *(len(line) for row in texts for text in row for line in text))


class Bar(NamedTuple):
    """One row of a bar chart: `label` is to its left, and `summary` to its right."""

    label: str
    parts: Mapping[str, float]
    summary: str
    alert: bool = False
    level: int = 0  # In a list of groups, 1 for a group and 2 for a part of the group above.


class CapacityLine(NamedTuple):
    """A line across the bars, at a device's memory."""

    value: float
    label: str


def capacity(hardware: Hardware | None) -> CapacityLine | None:
    if hardware is None:
        return None
    return CapacityLine(hardware.memory_bytes, f"{hardware.name}: {hardware.capacity}")


def draw_bars(
    lines: Sequence[str],
    bars: Sequence[Bar],
    colours: Mapping[str, str],
    describe: Callable[[float], str],
    *,
    limit: CapacityLine | None = None,
    selected: int | None = None,
    end: float = math.inf,
    row_height: int = 26,
    label_width: int = 44,
) -> theme.Drawing:
    """Horizontal bars under the heading `lines`, whose parts stack in the order of `colours`.

    `describe` formats a value for the hover label. Bars are cut off at `end`.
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
        # From these, the explorer's plot.js works out which row was clicked.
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
    """The plotly trace of one named part of every bar."""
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
