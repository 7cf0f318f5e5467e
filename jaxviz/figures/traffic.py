"""A step's communication: by mesh axis, or by the source line that causes it."""

import re
from collections.abc import Callable

from jaxviz.compiler.hlo.collectives import KINDS, Collective
from jaxviz.compiler.result import DryRun
from jaxviz.figures import theme
from jaxviz.figures.bars import Bar, draw_bars
from jaxviz.figures.facts import traffic
from jaxviz.text import duration, size

_COLOURS = dict(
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
    if rest := groups[_MOST_ROWS + 1 :] and groups[_MOST_ROWS:]:
        groups[_MOST_ROWS:] = [(f"{len(rest)} others", [c for _, group in rest for c in group])]
    bars = [
        Bar(
            name,
            {kind: run.cost([c for c in group if c.kind == kind]) for kind in KINDS},
            traffic(run, group),
        )
        for name, group in groups
    ]
    is_timed = run.seconds is not None
    measure = "time, a lower-bound estimate" if is_timed else "bytes"
    facts = [f"For one device and one call. Bars show {measure}." if bars else "There is none."]
    if run.unread:
        facts.append(f"Left out, since they could not be read: {len(run.unread)}.")
    lines = theme.heading(title, facts, 120)
    return draw_bars(lines, bars, _COLOURS, duration if is_timed else size)
