"""A table of leaves by devices as a plotly figure. Rows count down from 0, headers up from -1."""

import re
from collections import Counter
from collections.abc import Sequence

from jaxviz.figures import theme
from jaxviz.figures.table import MARKS, MOST_LABELLED_COLUMNS, TONE_COLOURS, Row, Table
from jaxviz.figures.theme import Drawing, escape

_LABEL_CHARACTERS = 52
_TALLEST = 32_000  # Browsers refuse a taller canvas.
_NARROW_PAGE = 860  # Text is left out where it would not fit a figure this wide.
_DIGIT_WIDTH = 5.6
_HOVER_HEIGHT = 104
_GRID_END, _BARS_START = 0.87, 0.885
_SPACE = "\N{NO-BREAK SPACE}"  # Other spaces collapse in SVG.


def draw_table(table: Table) -> Drawing:
    rows, columns, above = table.rows, len(table.columns), len(table.headers)
    lines = [*theme.heading(table.title, table.facts, 120), theme.legend(table.key)]
    for alert in table.alerts:
        lines += (theme.coloured(f"<b>{x}</b>", theme.ALERT) for x in theme.wrapped(alert, 114))
    labels = []
    for row, label in zip(rows, _shortened([row.label for row in rows]), strict=True):
        labels.append(" ".join(filter(None, (MARKS.get(row.tone), label, row.remark))))
    names = [theme.clip(header.name, _LABEL_CHARACTERS) for header in table.headers]
    facts = _aligned([row.facts for row in rows])
    left, right = round(14 + max(map(_pixels, labels + names))), theme.mono_width(facts, 10)
    cell_width = _GRID_END * (_NARROW_PAGE - left - right) / columns

    row_height = min(19, _TALLEST // (len(rows) + above))
    font = min(11, row_height - 1)
    height, top = row_height * (len(rows) + above), theme.heading_height(lines)
    down = (len(rows) - 0.5, -above - 0.5)
    # A row with no room above it for the hover box needs that room below.
    lacks_room = top + row_height * above < _HOVER_HEIGHT
    bottom = min(top + height, _HOVER_HEIGHT) + _HOVER_HEIGHT - top - height if lacks_room else 0
    frame = theme.base_frame(lines, height, t=top, b=max(6, bottom), l=left, r=right) | {
        "xaxis": theme.axis((-0.5, columns - 0.5), domain=[0, _GRID_END]),
        "yaxis": theme.axis(
            down,
            [*map(_toned, labels, rows), *(f"<i>{escape(name)}</i>" for name in names)],
            tickvals=[*range(len(rows)), *range(-above, 0)],
            tickfont={"size": font},
            ticklabelstandoff=4,
            showspikes=False,
            unifiedhovertitle={"text": " "},
        ),
        # In this mode alone, plotly puts the hover box under the row and not on it.
        "hovermode": "y unified",
        "xaxis2": theme.axis(
            (0, max([1, *(row.nbytes for row in rows)])), domain=[_BARS_START, 1], anchor="y2"
        ),
        "yaxis2": theme.axis(
            down,
            list(map(_toned, facts, rows)),
            anchor="x2",
            side="right",
            ticklabelstandoff=4,
            tickfont={"family": theme.MONO, "size": min(10, font)},
        ),
    }
    sizes = {
        "type": "bar",
        "orientation": "h",
        "x": [row.nbytes for row in rows],
        "xaxis": "x2",
        "yaxis": "y2",
        "width": 0.55,
        "marker": {"color": [TONE_COLOURS.get(row.tone, theme.GREY) for row in rows]},
        "hoverinfo": "skip",
    }
    traces = [_cells(table, cell_width), _header(table, cell_width), sizes, _hover(table)]
    return {"data": traces, "layout": frame}


def _cells(table: Table, cell_width: float) -> Drawing:
    codes: dict[str, int] = {theme.EMPTY: 0}
    grid, texts = [], []
    for row in table.rows:
        grid.append([codes.setdefault(fill, len(codes)) for fill in row.fills])
        texts.append([x if len(x) * _DIGIT_WIDTH < cell_width else "" for x in row.texts])
    is_labelled = len(table.columns) <= MOST_LABELLED_COLUMNS
    cells = theme.heatmap(grid, list(codes), hoverinfo="skip", xgap=2 if is_labelled else 0)
    if is_labelled and len(grid) * len(table.columns) <= 5_000:  # Plotly measures every text.
        font = {"color": theme.INK_ON_FILL, "size": 10}
        cells |= {"text": texts, "texttemplate": "%{text}", "textfont": font}
    return cells


def _header(table: Table, cell_width: float) -> Drawing:
    """A bar for each stretch of equal labels. A label that would touch its neighbour is dropped."""
    bars = []
    for y, header in enumerate(table.headers, -len(table.headers)):
        for label, start, length in header.runs():
            fits = len(label) * _DIGIT_WIDTH + 3 < length * cell_width
            hover = table.columns[start] if length == 1 else f"{header.name}: {label}"
            if label:
                bars.append((start - 0.47, length - 0.06, y, label if fits else "", hover))
    starts, lengths, lines, labels, hovers = zip(*bars, strict=True)
    return {
        "type": "bar",
        "orientation": "h",
        "base": starts,
        "x": lengths,
        "y": lines,
        "width": 0.88,
        "offset": -0.44,
        "marker": {"color": theme.EMPTY, "line": {"width": 0}},
        "text": list(map(escape, labels)),
        "textposition": "inside",
        "insidetextanchor": "middle",
        "constraintext": "none",
        "textangle": 0,
        "textfont": {"size": 10, "color": theme.INK},
        "hovertext": list(map(escape, hovers)),
        "hoverinfo": "text",
    }


def _hover(table: Table) -> Drawing:
    """One clear bar for each row carries its hover text; a string for each cell is far slower."""
    return {
        "type": "bar",
        "orientation": "h",
        "x": [len(table.columns)] * len(table.rows),
        "base": -0.5,
        "width": 1,
        "offset": -0.5,
        "marker": {"color": theme.CLEAR, "line": {"width": 0}},
        "hovertext": ["<br>".join(map(escape, row.hover)) for row in table.rows],
        "hoverinfo": "text",
    }


def _toned(text: str, row: Row) -> str:
    if not row.tone:
        return escape(text)
    return f"<b>{theme.marked(text, TONE_COLOURS[row.tone] == theme.ALERT)}</b>"


def _shortened(labels: Sequence[str]) -> list[str]:
    """Long labels lose parts to a `*`, and so still match their leaves.

    The parts that most rows share go first, since they tell rows apart the least.
    """
    shared = Counter(part for label in labels for part in set(label.split("/")))

    def shorten(label: str) -> str:
        parts = label.split("/")
        long = [index for index, part in enumerate(parts[:-1]) if len(part) > 4]
        for index in sorted(long, key=lambda i: (-shared[parts[i]], -len(parts[i])))[:-1]:
            if len(label) > _LABEL_CHARACTERS:
                parts[index] = "*"
                label = re.sub(r"(\A|/)\*(/\*)+(?=/)", r"\1*", "/".join(parts))
        if len(label) <= _LABEL_CHARACTERS:
            return label
        head, tail = label[:20], label[21 - _LABEL_CHARACTERS :]
        return f"{head.partition('[')[0]}*{tail.rpartition(']')[2]}"  # Never half a class.

    return list(map(shorten, labels))


def _aligned(facts: Sequence[Sequence[str]]) -> list[str]:
    """Monospaced columns, the first flush right."""
    columns: list[list[str]] = []
    for column in zip(*facts, strict=True):
        texts = [theme.clip(text, 30) for text in column]
        width, pad = max(map(len, texts)), str.ljust if columns else str.rjust
        columns.append([pad(text, width, _SPACE) for text in texts])
    return [(2 * _SPACE).join(line).rstrip() for line in zip(*columns, strict=True)]


def _pixels(label: str) -> float:
    """About how wide a label is in 11 px Helvetica."""
    return sum(
        3.4 if c in "ijlftr/.*[] " else 9 if c in "mw" or c.isupper() else 6.1 for c in label
    )
