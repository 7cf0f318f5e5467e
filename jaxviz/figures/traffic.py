"""A step's communication: by mesh axis, or by the source line that causes it."""

import re
from collections.abc import Callable
from itertools import chain

from jaxviz.compiler.records import Collective
from jaxviz.compiler.result import DryRun
from jaxviz.figures import theme
from jaxviz.figures.bars import Bar, draw_bars
from jaxviz.figures.facts import traffic
from jaxviz.hardware.links import KINDS
from jaxviz.text import count, duration, size

COLOURS = dict(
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
    return draw_bars(lines, bars, COLOURS, duration if is_timed else size)
