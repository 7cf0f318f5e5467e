"""The leaves-by-devices table that the device map and the diff share."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jaxviz.figures import theme
from jaxviz.figures.columns import Column
from jaxviz.figures.theme import Drawing, escape
from jaxviz.text import size

MOST_FOLDED_ROWS, MOST_ROWS = 300, 4_000
_LABEL_CHARACTERS = 52
_ROOMY_COLUMNS = 10
_TALLEST = 32_000  # Browsers refuse a taller canvas.
_TOTALS, _TICKS, _BANDS = 34, 18, 16
_GRID_END, _BARS_START = 0.82, 0.84


@dataclass(frozen=True)
class Row:
    label: str
    codes: Sequence[int | None]
    facts: Sequence[str]
    hover: Sequence[str]
    nbytes: int
    colour: str
    alert: bool = False


def draw_table(
    lines: Sequence[str],
    rows: Sequence[Row],
    columns: Sequence[Column],
    colours: Sequence[str],
    totals: Sequence[int],
    totals_name: str,
    selected: int | None = None,
) -> Drawing:
    """Labels, a heatmap, a bar and facts for each row, under a bar of `totals` for each column."""
    row_height = min(19, _TALLEST // max(len(rows), 1))
    body = row_height * max(len(rows), 1)
    height = body + _TICKS + _TOTALS
    labels = shortened([row.label for row in rows])
    facts = _aligned([row.facts for row in rows])
    top = theme.heading_height(lines) + _BANDS * any(column.band for column in columns)
    left = round(max(110, 10 + max(map(_pixels, labels), default=0)))
    right = theme.mono_width(facts, 10)
    frame = theme.base_frame(lines, height, t=top, b=6, l=left, r=right)

    labels = [theme.marked(text, row.alert) for text, row in zip(labels, rows, strict=True)]
    facts = [theme.marked(text, row.alert) for text, row in zip(facts, rows, strict=True)]
    across, down = (-0.5, len(columns) - 0.5), (max(len(rows), 1) - 0.5, -0.5)
    # Every nth column is labelled, so that the digits fit the narrowest map.
    digits = sum(len(column.label) for column in columns) if len(columns) > 3 else 0
    step = max(1, -(-digits // 24))
    ticks = [escape(c.label) if i % step == 0 else "" for i, c in enumerate(columns)]
    font = min(11, row_height - 1)
    unit, scale = _unit(max(totals, default=0))
    frame |= {
        "xaxis": theme.axis(
            across, ticks, domain=[0, _GRID_END], side="top", tickfont={"size": 10}
        ),
        "yaxis": theme.axis(
            down,
            labels,
            domain=[0, body / height],
            tickfont={"size": font},
            ticklabelstandoff=4,
        ),
        "xaxis2": theme.axis(
            (0, max([1, *(r.nbytes for r in rows)])), domain=[_BARS_START, 1], anchor="y2"
        ),
        "yaxis2": theme.axis(
            down,
            facts,
            domain=[0, body / height],
            anchor="x2",
            side="right",
            ticklabelstandoff=4,
            tickfont={"family": theme.MONO, "size": min(10, font)},
        ),
        "yaxis3": theme.axis((0, 1.7 * max([1, *totals])), domain=[1 - _TOTALS / height, 1]),
        "annotations": [
            _caption(f"{unit} {totals_name}", 1 - (_TOTALS - 10) / height),
            _caption("device", (body + 8) / height),
        ],
        "shapes": [
            theme.box((0, 1), (i - 0.5, i + 0.5), xref="paper", line={"color": colour, "width": 2})
            for i, row in enumerate(rows)
            if (colour := theme.SELECTED if i == selected else row.alert and theme.ALERT)
        ],
        "meta": {"rows": len(rows), "top": top + _TOTALS + _TICKS, "rowHeight": row_height},
    }
    _add_bands(frame, columns)
    bar = {"type": "bar", "orientation": "h", "y": list(range(len(rows)))}
    return {
        "data": [
            theme.heatmap(
                [row.codes for row in rows],
                colours,
                hoverinfo="skip",
                xgap=2 * (len(columns) <= 32),
            ),
            # One clear bar a row carries its hover text; a string for each cell is far slower.
            {
                **bar,
                "x": [len(columns)] * len(rows),
                "base": -0.5,
                "width": 1,
                "marker": {"color": theme.CLEAR, "line": {"width": 0}},
                "hovertext": ["<br>".join(map(escape, row.hover)) for row in rows],
                "hoverinfo": "text",
            },
            {
                **bar,
                "x": [row.nbytes for row in rows],
                "xaxis": "x2",
                "yaxis": "y2",
                "width": 0.55,
                "marker": {"color": [row.colour for row in rows], "line": {"width": 0}},
                "hoverinfo": "skip",
            },
            {
                "type": "bar",
                "y": list(totals),
                "yaxis": "y3",
                "width": 0.86,
                "marker": {"color": theme.faded(theme.GREY), "line": {"width": 0}},
                **_totals_text([_figure(total / scale) for total in totals]),
                "textposition": "outside" if len(columns) <= 17 else "none",
                "textfont": {"size": 10, "color": theme.INK},
                "hovertext": [
                    f"{escape(column.description)}<br>{size(total)} ({total:,} bytes) {totals_name}"
                    for column, total in zip(columns, totals, strict=False)
                ],
                "hoverinfo": "text",
            },
        ],
        "layout": frame,
    }


def _totals_text(figures: list[str]) -> theme.Drawing:
    """Over many narrow columns, equal totals are written once, and so need not shrink."""
    if len(figures) > _ROOMY_COLUMNS and len(set(figures)) == 1:
        text = [f"{figures[0]} each" * (n == len(figures) // 2) for n in range(len(figures))]
        return {"text": text, "constraintext": "none"}
    return {"text": figures}


def most_telling(weights: Sequence[tuple[bool, int]], most: int) -> list[int]:
    """The indices of the `most` heaviest rows, in their own order."""
    return sorted(sorted(range(len(weights)), key=weights.__getitem__, reverse=True)[:most])


def shortened(labels: Sequence[str]) -> list[str]:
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
    """Monospaced columns, the first flush right. No-break spaces survive SVG."""
    facts = [[theme.clip(fact, 30) for fact in row] for row in facts]
    widths = [max(map(len, column)) for column in zip(*facts, strict=True)]
    space = "\u00a0"
    lines = (
        [
            first.rjust(widths[0], space),
            *(x.ljust(n, space) for x, n in zip(rest, widths[1:], strict=True)),
        ]
        for first, *rest in facts
    )
    return [(2 * space).join(line).rstrip() for line in lines]


def _pixels(label: str) -> float:
    """About how wide a label is in 11 px Helvetica."""
    return sum(
        3.4 if c in "ijlftr/.*[] " else 9 if c in "mw" or c.isupper() else 6.1 for c in label
    )


def _unit(largest: int) -> tuple[str, int]:
    return size(largest).split()[1], 1024 ** max(0, (largest.bit_length() - 1) // 10)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 or value == 0 else f"{value:.1f}"


def _caption(text: str, y: float) -> Drawing:
    return theme.note(
        f"<i>{text}</i>", 0, y, xref="paper", yref="paper", xanchor="right", xshift=-4
    )


def _add_bands(frame: Drawing, columns: Sequence[Column]) -> None:
    """Name each run of columns on one host or platform, and rule a line between runs."""
    runs = [(band, len(list(run))) for band, run in itertools.groupby(c.band for c in columns)]
    edge = -0.5
    for band, length in runs if len(runs) <= 16 else ():
        if band:
            text = escape(band if len(runs) <= 4 else band.replace("host ", "h"))
            place = {"x": edge + length / 2, "y": 1, "yref": "paper", "yanchor": "bottom"}
            frame["annotations"].append({"text": text, "showarrow": False, **place})
        if edge > 0:
            line = {"color": theme.INK, "width": 1.5}
            frame["shapes"].append(
                theme.box((edge, edge), (0, 1), type="line", yref="paper", line=line)
            )
        edge += length
