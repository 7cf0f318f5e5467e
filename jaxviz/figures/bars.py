"""Rows of stacked bars, and the bar of what one device holds against its capacity."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxviz.figures import theme
from jaxviz.figures.theme import escape
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement import roles
from jaxviz.placement.records import Placement
from jaxviz.planning import assignment
from jaxviz.steps.dump import CUDA
from jaxviz.steps.run import DryRun
from jaxviz.text import size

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


RESULTS, TEMPORARIES = "results", "temporaries"
MEMORY_COLOURS = {
    roles.PARAMETER: theme.BLUE,
    roles.OPTIMIZER: theme.TEAL,
    roles.INPUT: theme.TILE_COLOURS[-1],
    roles.OTHER: theme.GREY,
    RESULTS: theme.PLUM,
    TEMPORARIES: theme.YELLOW,
}


def capacity(hardware: Hardware | None) -> Limit | None:
    if hardware is None:
        return None
    return Limit(hardware.memory_bytes, f"{hardware.name}: {hardware.capacity}")


def counted(run: DryRun | None) -> str:
    if run is None:
        return "Activations, gradients and other temporaries are not counted; a dry run adds them."
    rough = "" if run.compiler == CUDA else ", which is only a rough guide to an accelerator's"
    return f"Temporaries are the estimate of XLA's {run.compiler.upper()} compiler{rough}."


def draw_memory(
    preview: Placement, hardware: Hardware | None, run: DryRun | None = None
) -> theme.Drawing:
    parts = assignment.by_role(preview)
    if run:
        parts = parts | {RESULTS: run.output_bytes, TEMPORARIES: run.temp_bytes}
    total = run.total_bytes if run else sum(parts.values())
    is_over = hardware is not None and total > hardware.memory_bytes
    if run and run.fits is None:
        is_over = False
    summary = size(total)
    if hardware:
        summary += f", {total / hardware.memory_bytes:.0%}"
    if is_over:
        summary += ": does not fit"
    facts = [counted(run)]
    if invalid := sum(leaf.status == "invalid" for leaf in preview):
        facts.append(f"Leaves whose spec does not fit are left out: {invalid:,}.")
    amounts = {f"{name} {size(nbytes)}": name for name, nbytes in parts.items()}
    return draw_bars(
        theme.heading("Memory on each device", facts, 120),
        [Bar("", {label: parts[name] for label, name in amounts.items()}, summary, is_over)],
        {label: MEMORY_COLOURS[name] for label, name in amounts.items()},
        lambda nbytes: f"{nbytes / total:.0%}",
        limit=capacity(hardware),
    )
