"""A dry run in words, and its figures: memory, traffic, the peak and the timeline."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain

from jaxviz.figures import cards, theme
from jaxviz.figures.cards import Facts
from jaxviz.figures.charts import Bar, capacity, draw_bars
from jaxviz.figures.theme import escape
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.links import KINDS, slices_text
from jaxviz.placement import roles
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import type_text
from jaxviz.planning.assignment import by_role
from jaxviz.steps.comparison import METRICS, Comparison
from jaxviz.steps.cost import Timing
from jaxviz.steps.design import Design
from jaxviz.steps.dump import CPU, CUDA
from jaxviz.steps.listing import Holder, holders
from jaxviz.steps.records import Buffer, Collective, Moment
from jaxviz.steps.run import DryRun
from jaxviz.steps.source_text import Code
from jaxviz.steps.step import Step
from jaxviz.text import count, duration, listed, size

_RESULTS, _TEMPORARIES, _CONSTANTS = "results", "temporaries", "constants"
_MEMORY_COLOURS = {
    roles.PARAMETER: theme.BLUE,
    roles.OPTIMIZER: theme.TEAL,
    roles.INPUT: theme.TILE_COLOURS[-1],
    roles.OTHER: theme.GREY,
    _RESULTS: theme.PLUM,
    _TEMPORARIES: theme.YELLOW,
    _CONSTANTS: theme.TILE_COLOURS[-2],
}
COLLECTIVE_COLOURS = dict(
    zip(KINDS, (theme.BLUE, theme.YELLOW, theme.TEAL, theme.PLUM, theme.GREY), strict=True)
)
BUFFER_KINDS = {
    "argument": "arguments",
    "result": "results",
    "constant": "constants",
    "saved": "saved for the backward pass",
    "temporary": "other temporaries",
    "gap": "no array",
}
_BUFFER_COLOURS = {
    BUFFER_KINDS["argument"]: theme.BLUE,
    BUFFER_KINDS["result"]: theme.PLUM,
    BUFFER_KINDS["constant"]: _MEMORY_COLOURS[_CONSTANTS],
    BUFFER_KINDS["saved"]: theme.TILE_COLOURS[1],
    BUFFER_KINDS["temporary"]: theme.YELLOW,
    BUFFER_KINDS["gap"]: theme.GREY,
}
_PHASE_COLOURS = {"forward": theme.BLUE, "backward": theme.PLUM}

# These are chosen.
_MOST_TRAFFIC_ROWS = 8
_PEAK_ROW_HEIGHT = 19  # Pixels.
_PEAK_LABEL_WIDTH = 52  # Characters.
_PRINTED_PEAK_ROWS = 20
_LEAST_SHARE = 0.005  # Of the peak. A smaller line gets no row.
_NEAR = 2  # A capacity more times above the peak than this would flatten the timeline.


def dry_run_text(run: DryRun) -> str:
    text = cards.facts_text(dry_run_facts(run))
    for (kind, axes), group in run.grouped(lambda c: (c.kind, c.axes)).items():
        text += f"\n  {kind} over {', '.join(axes)}: {traffic(run, group)}"
    return "\n\n".join([text, *map(str, run.findings), *cards.ignored_text(run)])


def dry_run_card(run: DryRun) -> str:
    card = cards.facts_card(dry_run_facts(run))
    if run.findings or run.ignored:
        card += cards.report_card(run)
    return card


def comparison_text(comparison: Comparison) -> str:
    return f"{cards.facts_text(_comparison_facts(comparison))}\n\n{cards.report_text(comparison)}"


def comparison_card(comparison: Comparison) -> str:
    return cards.facts_card(_comparison_facts(comparison)) + cards.report_card(comparison)


def step_facts(step: Step) -> Facts:
    if step.workload:
        yield from step.workload.facts()


def design_facts(design: Design) -> Facts:
    """All but its plan."""
    if design.step and design.step.workload:
        yield from design.step.workload.facts()
    else:
        yield "Model", design.example or "a tree or a step of your own"
    yield "Hardware", design.hardware.name if design.hardware else "none chosen"
    if design.compiler:
        yield "Compiler", design.compiler
    if design.total_bytes is not None:
        yield (
            "Memory",
            f"{size(design.total_bytes)} a device, in the dry run that it was saved with",
        )


def dry_run_facts(run: DryRun) -> Facts:
    devices = f"{run.mesh.size:,} × {run.hardware.name}" if run.hardware else run.mesh.roster
    yield "Dry run", f"{run.mesh} on {devices}. Compiled only: nothing was executed."
    if run.hardware and (slices := slices_text(run.mesh, run.hardware)):
        yield "Slices", slices
    if run.workload:
        yield from run.workload.facts()
    yield "Memory", _memory_fact(run)
    yield "Traffic", _traffic_fact(run)
    for reason in dict.fromkeys(run.unknown.values()):
        yield "Unknown", f"{reason} So there is no estimate of the step's time."
    if timing := run.timing:
        yield from timing_facts(timing)
        if run.is_partial or not all(work.is_sure for work in run.work):
            yield "Caution", "The estimate leaves out, or takes once, what could not be counted."
    yield "Compiler", f"{compiler_text(run)} {run.note}".rstrip()


def _memory_fact(run: DryRun) -> str:
    memory = (
        f"{size(run.total_bytes)} a device: {size(run.argument_bytes)} of arguments, "
        f"{size(run.output_bytes)} of results, {size(run.temp_bytes)} of temporaries."
    )
    if "memory" in run.unknown:
        memory = f"At least {memory}"
    if run.hardware:
        verdict = {True: "Fits", False: "Does not fit", None: "It is not known whether it fits"}
        memory += f" {verdict[run.fits]} in {run.hardware.capacity}."
    return memory


def _traffic_fact(run: DryRun) -> str:
    sent = "No collective that could be read." if run.unread else "No collective."
    if run.collectives:
        number = count(len(run.collectives), "collective")
        least = "at least " if run.unread else ""
        sent = f"{number}. In one call, each device moves {least}{traffic(run, run.collectives)}."
    if run.unread:
        sent += f" The total and the step's time are unknown: could not read {listed(run.unread)}."
    if run.seconds:
        sent += " Times are lower-bound estimates from link speeds, not measurements."
    return sent


def _comparison_facts(comparison: Comparison) -> Facts:
    yield "Comparison", "One device's figures against the baseline's, both from the compiler."
    for name, change in comparison.changes.items():
        yield METRICS[name].title, METRICS[name].describe(change)


def compiler_text(run: DryRun) -> str:
    """Which compiler gave the figures, and how far they can be trusted."""
    if run.compiler == CUDA:
        return (
            f"XLA's CUDA compiler, for the {run.target}. Argument bytes are exact. "
            "Temporaries and collectives are read after optimisation. On hardware, "
            "autotuning and communication buffers can add memory."
        )
    if run.compiler != CPU:
        return "The job's own XLA compiler."
    text = (
        "XLA's CPU compiler. Argument bytes are exact. Temporaries are only a rough guide to "
        "an accelerator's. An accelerator's compiler may merge or move some collectives."
    )
    if run.hardware and run.hardware.platform == "gpu" and not run.note:
        text += " The cuda-compiler extra comes closer for GPUs."
    return text


def traffic(run: DryRun, collectives: Sequence[Collective]) -> str:
    text = size(sum(collective.total_bytes for collective in collectives))
    if run.seconds is not None:
        text += f", ≥ {duration(run.cost(collectives))}"
    if any(collective.count is None for collective in collectives):
        text += " (count unknown, taken as 1)"
    return text


def timing_line(timing: Timing) -> str:
    text = f"An estimated {duration(timing.step_seconds)} a step"
    if timing.tokens_per_second:
        text += f", or {_rounded(timing.tokens_per_second)} tokens a second"
    return f"{text}, limited by {timing.limit}."


def _rounded(number: float) -> str:
    """To three significant digits, since it is an estimate."""
    return f"{float(f'{number:.3g}'):,.0f}"


def timing_facts(timing: Timing) -> Facts:
    text = f"About {duration(timing.step_seconds)}, an estimate and not a measurement"
    if timing.traffic_seconds:
        compute, exposed = duration(timing.compute_seconds), duration(timing.exposed_seconds)
        text += f": {compute} of compute and {exposed} of exposed traffic"
    text += f". Limited by {timing.limit}."
    if timing.floor_seconds:
        text += f" No run can beat {duration(timing.floor_seconds)}."
    yield "Step time", text
    yield from utilisation_facts(timing)


def utilisation_facts(timing: Timing) -> Facts:
    if not timing.utilisation:
        return
    text = f"An estimated {timing.utilisation:.0%} of the peak FLOP/s"
    if timing.tokens_per_second:
        text += (
            f", or {timing.model_utilisation:.0%} by the model's own FLOPs (MFU). "
            f"About {_rounded(timing.tokens_per_second)} tokens a second"
        )
    yield "Utilisation", f"{text}."


def _memory_caveat(run: DryRun | None) -> str:
    if run is None:
        return "Activations, gradients and other temporaries are not counted; a dry run adds them."
    rough = "" if run.compiler == CUDA else ", which is only a rough guide to an accelerator's"
    return f"Temporaries are the estimate of XLA's {run.compiler.upper()} compiler{rough}."


def usual_views(run: DryRun) -> list[str]:
    """The figures that a notebook shows under a run's card."""
    views = ["memory"]
    if run.fits is False:
        views.append("peak")
    if run.collectives:
        views += ["traffic", "sources"]
    return views


def draw_run_memory(run: DryRun) -> theme.Drawing:
    return draw_memory(run.placement, run.hardware, run)


def draw_memory(
    preview: Placement, hardware: Hardware | None, run: DryRun | None = None
) -> theme.Drawing:
    """One device's memory against its capacity. Without a run, only the arrays count."""
    parts = by_role(preview)
    if run:
        parts = parts | {_RESULTS: run.output_bytes, _TEMPORARIES: run.temp_bytes}
    total = run.total_bytes if run else sum(parts.values())
    is_over = hardware is not None and total > hardware.memory_bytes
    if run and run.fits is None:
        is_over = False
    summary = size(total)
    if hardware:
        summary += f", {total / hardware.memory_bytes:.0%}"
    if is_over:
        summary += ": does not fit"
    facts = [_memory_caveat(run)]
    if invalid := sum(leaf.status == "invalid" for leaf in preview):
        facts.append(f"Leaves whose spec does not fit are left out: {invalid:,}.")
    amounts = {f"{name} {size(nbytes)}": name for name, nbytes in parts.items()}
    return draw_bars(
        theme.heading("Memory on each device", facts, 120),
        [Bar("", {label: parts[name] for label, name in amounts.items()}, summary, is_over)],
        {label: _MEMORY_COLOURS[name] for label, name in amounts.items()},
        lambda nbytes: f"{nbytes / total:.0%}",
        limit=capacity(hardware),
    )


def draw_traffic(run: DryRun) -> theme.Drawing:
    return _draw_grouped_traffic(
        run, "Traffic by mesh axis", lambda collective: " + ".join(collective.axes)
    )


def draw_sources(run: DryRun) -> theme.Drawing:
    def line(collective: Collective) -> str:
        place = re.split(r"[/\\]", collective.source)[-1] or "no line recorded"
        return f"{place}  {collective.code}".rstrip()

    return _draw_grouped_traffic(run, "The costliest source lines", line)


def _draw_grouped_traffic(
    run: DryRun, title: str, label: Callable[[Collective], str]
) -> theme.Drawing:
    groups = list(run.grouped(label).items())
    if len(groups) > _MOST_TRAFFIC_ROWS + 1:
        rest = [group for _, group in groups[_MOST_TRAFFIC_ROWS:]]
        groups[_MOST_TRAFFIC_ROWS:] = [(f"{len(rest)} others", list(chain(*rest)))]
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


def draw_peak(run: DryRun, height: int = 480) -> theme.Drawing:
    """The buffers that are live at the peak, in as many rows as fit in `height` pixels."""
    total = run.total_bytes or 1
    title = f"At the peak: {size(run.total_bytes)} on each device, by scope and line"
    lines = theme.heading(title, [f"{_memory_caveat(run)} Shapes are one device's."], 130)
    room = (height - theme.heading_height([*lines, "the key"]) - 6) // _PEAK_ROW_HEIGHT
    bars = []
    for holder, is_part in peak_rows(holders(run), max(room, 2), _LEAST_SHARE * total):
        summary = f"{size(holder.bytes):>10} {holder.bytes / total:4.0%}"
        if is_part:
            summary += "  " + theme.clip(arrays_text(holder.buffers), 26)
        label = "  " + holder.name if is_part else _clip_start(holder.name, _PEAK_LABEL_WIDTH)
        parts = {BUFFER_KINDS[kind]: n for kind, n in holder.by_kind.items() if n > total / 10_000}
        bars.append(Bar(label, parts, summary, level=2 if is_part else 1))
    return draw_bars(
        lines,
        bars,
        _BUFFER_COLOURS,
        size,
        row_height=_PEAK_ROW_HEIGHT,
        label_width=_PEAK_LABEL_WIDTH,
    )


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
    for holder, is_part in peak_rows(
        holders(run), _PRINTED_PEAK_ROWS, _LEAST_SHARE * run.total_bytes
    ):
        name = f"  {theme.clip(holder.name, 70)}  {arrays_text(holder.buffers)}"
        lines.append(f"{size(holder.bytes):>11}  {name if is_part else holder.name}".rstrip())
    return "\n".join(lines)


def draw_timeline(run: DryRun, height: int = 300) -> theme.Drawing:
    """Live bytes at each operation of XLA's schedule. `height` is the whole figure's, in pixels."""
    title = "Memory through the step, on each device"
    across = "Across: the compiled operations in order, with a loop's body once. It is not time."
    moments = run.timeline
    if not moments:
        total = size(run.total_bytes)
        fact = f"This run lacks XLA's schedule, so only the total is known: {total}."
        return theme.words_only(title, fact)
    held = _held_throughout(run)
    key = {f"{name} {size(nbytes)}": _MEMORY_COLOURS[name] for name, nbytes in held.items()}
    key[_TEMPORARIES] = _MEMORY_COLOURS[_TEMPORARIES]
    lines = [*theme.heading(title, [_memory_caveat(run)], 120), theme.legend(key)]
    top, bottom = theme.heading_height(lines), 40
    frame = theme.base_frame(lines, max(height - top - bottom, 40), t=top, b=bottom, l=64, r=8)

    limit = capacity(run.hardware)
    if limit and limit.value > _NEAR * run.total_bytes:
        limit = None
    headroom = 1.16  # For the peak's label.
    highest = headroom * max(run.total_bytes, limit.value if limit else 1)
    span, ticks = (-0.5, len(moments) - 0.5), _ticks(highest)
    grid = {"tickvals": ticks, "showgrid": True, "gridcolor": theme.EMPTY, "ticklabelstandoff": 4}
    below = {"yref": "paper", "yanchor": "top", "yshift": -21, "opacity": 0.7}
    frame |= {
        "xaxis": theme.axis(span),
        "yaxis": theme.axis((0, highest), list(map(size, ticks)), **grid),
        "hovermode": "x",
        "shapes": [],
        "annotations": [theme.note(across, span[1], 0, xanchor="right", **below)],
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
    held |= {_RESULTS: run.output_bytes, _CONSTANTS: run.constant_bytes}
    return {name: nbytes for name, nbytes in held.items() if nbytes > run.total_bytes / 1000}


def _bands(
    held: dict[str, int], moments: Sequence[Moment], span: tuple[float, float], code: Code
) -> list[theme.Drawing]:
    band = {"type": "scatter", "mode": "lines", "fill": "tonexty"}
    traces = []
    for name, top in zip(held, itertools.accumulate(held.values()), strict=True):
        look = {"fillcolor": _MEMORY_COLOURS[name], "line": {"width": 0}, "hoverinfo": "skip"}
        traces.append({"name": name, "x": list(span), "y": [top, top], **band, **look})
    padded = [moments[0], *moments, moments[-1]]
    colour = _MEMORY_COLOURS[_TEMPORARIES]
    temporaries = {
        "name": _TEMPORARIES,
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
        if phase in _PHASE_COLOURS:
            across = (start - 0.5, end - 0.5)
            frame["shapes"].append(
                theme.box(across, (-7, -4), fillcolor=_PHASE_COLOURS[phase], **strip)
            )
        start = end
    for phase in _PHASE_COLOURS:
        if indices := [index for index, moment in enumerate(moments) if moment.phase == phase]:
            middle, below = indices[len(indices) // 2], {"yanchor": "top", "yshift": -6}
            frame["annotations"].append(theme.note(phase, middle, 0, yref="paper", **below))


def _ticks(highest: float) -> list[int]:
    """Three to five multiples of a power of two, so that their labels are round."""
    step = 1
    while highest / step > 5:
        step *= 2
    return list(range(0, int(highest) + 1, step))
