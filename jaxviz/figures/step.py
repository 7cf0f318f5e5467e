"""What a step holds at its peak and over time, and what it sends."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

from jaxviz.figures import bars, theme
from jaxviz.figures.bars import Bar, counted, draw_bars
from jaxviz.figures.cards import traffic
from jaxviz.figures.theme import escape
from jaxviz.hardware.links import KINDS
from jaxviz.placement.specs import type_text
from jaxviz.planning.assignment import by_role
from jaxviz.steps.listing import Holder, holders
from jaxviz.steps.records import Buffer, Collective, Moment
from jaxviz.steps.run import DryRun
from jaxviz.steps.source_text import Code
from jaxviz.text import count, duration, size

COLLECTIVE_COLOURS = dict(
    zip(KINDS, (theme.BLUE, theme.YELLOW, theme.TEAL, theme.PLUM, theme.GREY), strict=True)
)
_MOST_ROWS = 8


def draw_traffic(run: DryRun) -> theme.Drawing:
    return _draw(run, "Traffic by mesh axis", lambda collective: " + ".join(collective.axes))


def draw_sources(run: DryRun) -> theme.Drawing:
    def line(collective: Collective) -> str:
        place = re.split(r"[/\\]", collective.source)[-1] or "no line recorded"
        return f"{place}  {collective.code}".rstrip()

    return _draw(run, "The costliest source lines", line)


def _draw(run: DryRun, title: str, label: Callable[[Collective], str]) -> theme.Drawing:
    groups = list(run.grouped(label).items())
    if len(groups) > _MOST_ROWS + 1:
        rest = [group for _, group in groups[_MOST_ROWS:]]
        groups[_MOST_ROWS:] = [(f"{len(rest)} others", list(chain(*rest)))]
    bars = []
    for name, group in groups:
        costs = {}
        for kind in KINDS:
            costs[kind] = run.cost([collective for collective in group if collective.kind == kind])
        bars.append(Bar(name, costs, traffic(run, group)))
    is_timed = run.seconds is not None
    measure = "time, a lower-bound estimate" if is_timed else "bytes"
    facts = [f"For one device and one call. Bars show {measure}." if bars else "There is none."]
    if run.unread:
        facts.append(f"Left out as unreadable: {count(len(run.unread), 'operation')}.")
    lines = theme.heading(title, facts, 120)
    return draw_bars(lines, bars, COLLECTIVE_COLOURS, duration if is_timed else size)


BUFFER_KINDS = {
    "argument": "arguments",
    "result": "results",
    "constant": "constants",
    "saved": "saved for the backward pass",
    "temporary": "other temporaries",
    "gap": "no array",
}
_COLOURS = dict(
    zip(
        BUFFER_KINDS.values(),
        (
            theme.BLUE,
            theme.PLUM,
            theme.TILE_COLOURS[-2],
            theme.TILE_COLOURS[1],
            theme.YELLOW,
            theme.GREY,
        ),
        strict=True,
    )
)
_ROW_HEIGHT = 19
_LABEL_WIDTH = 52
_PRINTED_ROWS = 20
_LEAST_SHARE = 0.005  # Of the total. A smaller line gets no row.


def draw_peak(run: DryRun, height: int = 480) -> theme.Drawing:
    """It has as many rows as fit in `height` pixels."""
    total = run.total_bytes or 1
    title = f"At the peak: {size(run.total_bytes)} on each device, by scope and line"
    lines = theme.heading(title, [f"{counted(run)} Shapes are one device's."], 130)
    room = (height - theme.heading_height([*lines, "the key"]) - 6) // _ROW_HEIGHT
    bars = []
    for holder, is_part in peak_rows(holders(run), max(room, 2), _LEAST_SHARE * total):
        summary = f"{size(holder.bytes):>10} {holder.bytes / total:4.0%}"
        if is_part:
            summary += "  " + theme.clip(arrays_text(holder.buffers), 26)
        label = "  " + holder.name if is_part else _clip_start(holder.name, _LABEL_WIDTH)
        parts = {BUFFER_KINDS[kind]: n for kind, n in holder.by_kind.items() if n > total / 10_000}
        bars.append(Bar(label, parts, summary, level=2 if is_part else 1))
    return draw_bars(lines, bars, _COLOURS, size, row_height=_ROW_HEIGHT, label_width=_LABEL_WIDTH)


def peak_rows(found: Sequence[Holder], room: int, least: float) -> list[tuple[Holder, bool]]:
    """The largest scopes and lines that fit in `room` rows, and whether each is a line.

    Scopes that are left out share a last row, so that the scopes' bars add up to the total.
    """
    every = [holder for scope in found for holder in (scope, *scope.parts)]
    # The sort is stable and no line is larger than its scope, so a line never comes without it.
    largest = sorted((x for x in every if x.bytes >= least), key=lambda holder: -holder.bytes)
    shown = set(map(id, largest[: room - 1]))
    chosen, rest = [], []
    for scope in found:
        if id(scope) in shown:
            chosen += [(scope, False), *((x, True) for x in scope.parts if id(x) in shown)]
        else:
            rest.append(scope)
    if len(rest) > 1:
        buffers = tuple(buffer for scope in rest for buffer in scope.buffers)
        rest = [Holder(count(len(rest), "smaller group"), buffers)]
    return chosen + [(scope, False) for scope in rest]


def arrays_text(buffers: Sequence[Buffer]) -> str:
    """Such as "5 × bf16[12,8,2048]": the shape that takes the most, and "…" if there are others."""
    totals: Counter[str] = Counter()
    numbers: Counter[str] = Counter()
    for buffer in buffers:
        if buffer.dtype:
            text = type_text(buffer.dtype, buffer.shape)
            totals[text] += buffer.bytes
            numbers[text] += 1
    if not totals:
        return ""
    [(text, _)] = totals.most_common(1)
    if numbers[text] > 1:
        text = f"{numbers[text]:,} × {text}"
    return f"{text} …" if len(totals) > 1 else text


def _clip_start(scope: str, most: int) -> str:
    """A scope's last parts say the most."""
    return scope if len(scope) <= most else "…" + scope[1 - most :]


def peak_text(run: DryRun) -> str:
    lines = [f"At the peak: {size(run.total_bytes)} on each device"]
    for holder, is_part in peak_rows(holders(run), _PRINTED_ROWS, _LEAST_SHARE * run.total_bytes):
        name = f"  {theme.clip(holder.name, 70)}  {arrays_text(holder.buffers)}"
        lines.append(f"{size(holder.bytes):>11}  {name if is_part else holder.name}".rstrip())
    return "\n".join(lines)


_PHASES = {"forward": theme.BLUE, "backward": theme.PLUM}
_CONSTANTS = "constants"
_TIMELINE_COLOURS = bars.MEMORY_COLOURS | {_CONSTANTS: theme.TILE_COLOURS[-2]}
_NEAR = 2  # A capacity further above the peak than this would flatten the picture.
_BOTTOM = 40
_TITLE = "Memory through the step, on each device"
_ACROSS = "Across: the compiled operations in order, with a loop's body once. It is not time."


def draw_timeline(run: DryRun, height: int = 300) -> theme.Drawing:
    """`height` is that of the whole figure, in pixels."""
    moments = run.timeline
    if not moments:
        total = size(run.total_bytes)
        fact = f"This run lacks XLA's schedule, so only the total is known: {total}."
        return theme.words_only(_TITLE, fact)
    held = _held_throughout(run)
    key = {f"{name} {size(nbytes)}": _TIMELINE_COLOURS[name] for name, nbytes in held.items()}
    key[bars.TEMPORARIES] = _TIMELINE_COLOURS[bars.TEMPORARIES]
    lines = [*theme.heading(_TITLE, [bars.counted(run)], 120), theme.legend(key)]
    top = theme.heading_height(lines)
    frame = theme.base_frame(lines, max(height - top - _BOTTOM, 40), t=top, b=_BOTTOM, l=64, r=8)

    limit = bars.capacity(run.hardware)
    if limit and limit.value > _NEAR * run.total_bytes:
        limit = None
    highest = 1.16 * max(run.total_bytes, limit.value if limit else 1)
    span, ticks = (-0.5, len(moments) - 0.5), _ticks(highest)
    grid = {"tickvals": ticks, "showgrid": True, "gridcolor": theme.EMPTY, "ticklabelstandoff": 4}
    below = {"yref": "paper", "yanchor": "top", "yshift": -21, "opacity": 0.7}
    frame |= {
        "xaxis": theme.axis(span),
        "yaxis": theme.axis((0, highest), list(map(size, ticks)), **grid),
        "hovermode": "x",
        "shapes": [],
        "annotations": [theme.note(_ACROSS, span[1], 0, xanchor="right", **below)],
    }
    code = run.code
    peak = max(range(len(moments)), key=lambda index: moments[index].bytes)
    _mark_peak(frame, run, peak, code)
    _mark_phases(frame, moments)
    if limit:
        line = {"color": theme.ALERT, "width": 2, "dash": "dot"}
        frame["shapes"].append(theme.box(span, (limit.value, limit.value), type="line", line=line))
        # At the end that is further from the peak, whose label could cover it.
        side, x = ("right", span[1]) if peak < len(moments) / 2 else ("left", span[0])
        label = theme.note(escape(limit.label), x, limit.value, xanchor=side, yanchor="top")
        frame["annotations"].append(label)
    return {"data": _bands(held, moments, span, code), "layout": frame}


def _held_throughout(run: DryRun) -> dict[str, int]:
    """Without the parts that are too thin to see."""
    held = by_role(run.placement)
    held |= {bars.RESULTS: run.output_bytes, _CONSTANTS: run.constant_bytes}
    return {name: nbytes for name, nbytes in held.items() if nbytes > run.total_bytes / 1000}


def _bands(
    held: dict[str, int], moments: Sequence[Moment], span: tuple[float, float], code: Code
) -> list[theme.Drawing]:
    band = {"type": "scatter", "mode": "lines", "fill": "tonexty"}
    traces = []
    for name, top in zip(held, itertools.accumulate(held.values()), strict=True):
        look = {"fillcolor": _TIMELINE_COLOURS[name], "line": {"width": 0}, "hoverinfo": "skip"}
        traces.append({"name": name, "x": list(span), "y": [top, top], **band, **look})
    padded = [moments[0], *moments, moments[-1]]
    colour = _TIMELINE_COLOURS[bars.TEMPORARIES]
    temporaries = {
        "name": bars.TEMPORARIES,
        "x": [span[0], *range(len(moments)), span[1]],
        "y": [moment.bytes for moment in padded],
        "fillcolor": theme.faded(colour),
        "line": {"color": colour, "width": 1.5, "shape": "hvh"},
        "customdata": [_hover(moment, code) for moment in padded],
        "hovertemplate": "%{customdata}<extra></extra>",
    }
    return [*traces, temporaries | band]


def _hover(moment: Moment, code: Code) -> str:
    lines = [
        ", ".join(filter(None, (size(moment.bytes), moment.phase))),
        code.short(moment.source),
        theme.clip(code.text(moment.source).strip(), 80),
    ]
    return "<br>".join(escape(line) for line in lines if line)


def _mark_peak(frame: theme.Drawing, run: DryRun, index: int, code: Code) -> None:
    """The line goes on up to what XLA reserves, since that is what has to fit."""
    moment = run.timeline[index]
    label = f"<b>peak {size(run.total_bytes)}</b>"
    if run.hardware:
        share = run.total_bytes / run.hardware.memory_bytes
        label += f" ({share:.0%} of {escape(theme.clip(run.hardware.name, 20))})"
    if moment.source:
        label += f" at {escape(theme.clip(code.short(moment.source), 40))}"
    if (unused := run.total_bytes - moment.bytes) > run.total_bytes / 100:
        label += f", {size(unused)} unused"
    line = {"color": theme.INK, "width": 1, "dash": "3px,3px"}
    frame["shapes"].append(theme.box((index, index), (0, 1), type="line", yref="paper", line=line))
    side, shift = ("left", 4) if index < len(run.timeline) / 2 else ("right", -4)
    place = {"yref": "paper", "xanchor": side, "xshift": shift, "yanchor": "top", "yshift": 4}
    frame["annotations"].append(theme.note(label, index, 1, **place))


def _mark_phases(frame: theme.Drawing, moments: Sequence[Moment]) -> None:
    """A strip under the plot. XLA interleaves the passes, so each is named at its middle."""
    strip = {"yref": "paper", "ysizemode": "pixel", "yanchor": 0, "line": {"width": 0}}
    start = 0
    for phase, group in itertools.groupby(moment.phase for moment in moments):
        end = start + len(list(group))
        if phase in _PHASES:
            across = (start - 0.5, end - 0.5)
            frame["shapes"].append(theme.box(across, (-7, -4), fillcolor=_PHASES[phase], **strip))
        start = end
    for phase in _PHASES:
        if indices := [index for index, moment in enumerate(moments) if moment.phase == phase]:
            middle, below = indices[len(indices) // 2], {"yanchor": "top", "yshift": -6}
            frame["annotations"].append(theme.note(phase, middle, 0, yref="paper", **below))


def _ticks(highest: float) -> list[int]:
    """Three to five multiples of a power of two, so that their labels are round."""
    step = 1
    while highest / step > 5:
        step *= 2
    return list(range(0, int(highest) + 1, step))
