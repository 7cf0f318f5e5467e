"""What one device holds at a step's peak: a bar for each scope, and under it for its lines."""

from collections import Counter
from collections.abc import Sequence

from jaxviz.compiler.peak import Holder, holders
from jaxviz.compiler.records import Buffer
from jaxviz.compiler.result import DryRun
from jaxviz.figures import memory, theme
from jaxviz.figures.bars import Bar, draw_bars
from jaxviz.placement.info import type_text
from jaxviz.text import count, size

KINDS = {
    "argument": "arguments",
    "result": "results",
    "constant": "constants",
    "saved": "saved for the backward pass",
    "temporary": "other temporaries",
    "gap": "no array",
}
_COLOURS = dict(
    zip(
        KINDS.values(),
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
    lines = theme.heading(title, [f"{memory.counted(run)} Shapes are one device's."], 130)
    room = (height - theme.heading_height([*lines, "the key"]) - 6) // _ROW_HEIGHT
    bars = []
    for holder, is_part in rows(holders(run), max(room, 2), _LEAST_SHARE * total):
        summary = f"{size(holder.bytes):>10} {holder.bytes / total:4.0%}"
        if is_part:
            summary += "  " + theme.clip(arrays_text(holder.buffers), 26)
        label = "  " + holder.name if is_part else _clip_start(holder.name, _LABEL_WIDTH)
        parts = {KINDS[kind]: n for kind, n in holder.by_kind.items() if n > total / 10_000}
        bars.append(Bar(label, parts, summary, level=2 if is_part else 1))
    return draw_bars(lines, bars, _COLOURS, size, row_height=_ROW_HEIGHT, label_width=_LABEL_WIDTH)


def rows(found: Sequence[Holder], room: int, least: float) -> list[tuple[Holder, bool]]:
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
    for holder, is_part in rows(holders(run), _PRINTED_ROWS, _LEAST_SHARE * run.total_bytes):
        name = f"  {theme.clip(holder.name, 70)}  {arrays_text(holder.buffers)}"
        lines.append(f"{size(holder.bytes):>11}  {name if is_part else holder.name}".rstrip())
    return "\n".join(lines)
