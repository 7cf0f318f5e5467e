"""What one device holds from a step's first operation to its last."""

import itertools
from collections.abc import Sequence

from jaxviz.compiler.code import Code
from jaxviz.compiler.records import Moment
from jaxviz.compiler.result import DryRun
from jaxviz.figures import memory, theme
from jaxviz.figures.theme import escape
from jaxviz.planning.memory import by_role
from jaxviz.text import size

_PHASES = {"forward": theme.BLUE, "backward": theme.PLUM}
_CONSTANTS = "constants"
_COLOURS = memory.COLOURS | {_CONSTANTS: theme.TILE_COLOURS[-2]}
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
    key = {f"{name} {size(nbytes)}": _COLOURS[name] for name, nbytes in held.items()}
    key[memory.TEMPORARIES] = _COLOURS[memory.TEMPORARIES]
    lines = [*theme.heading(_TITLE, [memory.counted(run)], 120), theme.legend(key)]
    top = theme.heading_height(lines)
    frame = theme.base_frame(lines, max(height - top - _BOTTOM, 40), t=top, b=_BOTTOM, l=64, r=8)

    limit = memory.capacity(run.hardware)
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
    held |= {memory.RESULTS: run.output_bytes, _CONSTANTS: run.constant_bytes}
    return {name: nbytes for name, nbytes in held.items() if nbytes > run.total_bytes / 1000}


def _bands(
    held: dict[str, int], moments: Sequence[Moment], span: tuple[float, float], code: Code
) -> list[theme.Drawing]:
    band = {"type": "scatter", "mode": "lines", "fill": "tonexty"}
    traces = []
    for name, top in zip(held, itertools.accumulate(held.values()), strict=True):
        look = {"fillcolor": _COLOURS[name], "line": {"width": 0}, "hoverinfo": "skip"}
        traces.append({"name": name, "x": list(span), "y": [top, top], **band, **look})
    padded = [moments[0], *moments, moments[-1]]
    colour = _COLOURS[memory.TEMPORARIES]
    temporaries = {
        "name": memory.TEMPORARIES,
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
