"""A labelled grid of coloured cells, which leaves out its middle when it is large."""

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxviz.figures import theme
from jaxviz.figures.theme import escape

GAP = "⋯"
_SMALL_FONT = 10
GOOD, BAD = 4, 1  # Pale blue and orange among the shard colours.


class Cell(NamedTuple):
    colour: int | None
    text: str
    hover: Sequence[str]


class Side(NamedTuple):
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
    if down.length > down.most or across.length > across.most:
        lines = [*lines, f"{down.length:,} × {across.length:,} in all; {GAP} marks those left out."]
    gap = Cell(None, GAP, ["left out"])
    grey = len(theme.TILE_COLOURS)
    cells = [
        [gap if row is None or column is None else cell(row, column) for column in across.shown]
        for row in down.shown
    ]
    row_labels = [theme.clip(label, 24 if compact else 60) for label in down.labels]
    column_labels = [theme.clip(label, 24) for label in across.labels]
    widest = max(map(len, column_labels))
    slanted = len(column_labels) * (6 * widest + 6) > (230 if compact else 680)
    height = max(
        (19 if compact else 24) * len(cells), min(90 * len(cells), 130 if compact else 260)
    )
    frame = theme.base_frame(
        lines,
        height,
        t=theme.heading_height(lines),
        b=14 + 5 * widest if slanted else 22,
        l=max(10 + 6 * max(map(len, row_labels)), 4 * widest * slanted),
        r=6,
    )
    frame["xaxis"] = theme.axis(
        (-0.5, len(cells[0]) - 0.5), list(map(escape, column_labels)), tickangle=-45 * slanted
    )
    frame["yaxis"] = theme.axis((len(cells) - 0.5, -0.5), list(map(escape, row_labels)))
    # Left to fit the text itself, plotly measures every cell.
    texts = [[[c.text] for c in row] for row in cells]
    room = 1.7 * (200 if compact else 680) / len(cells[0])
    if _longest(texts) * _SMALL_FONT > room and height / len(cells) >= 2 * theme.LINE_HEIGHT:
        wrap = textwrap.TextWrapper(_longest(texts) // 2 + 3, break_long_words=False).wrap
        texts = [[wrap(c.text) for c in row] for row in cells]
    fitting_font = int(room / _longest(texts))
    trace = theme.heatmap(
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
    return {"data": [trace], "layout": frame}


def _longest(texts: list[list[list[str]]]) -> int:
    return max(1, *(len(line) for row in texts for text in row for line in text))
