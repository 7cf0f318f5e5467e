"""The mesh shapes of a sweep, best first, by their memory."""

import math

from jaxviz.figures import memory, theme
from jaxviz.figures.bars import Bar, draw_bars
from jaxviz.figures.facts import candidate_text
from jaxviz.search.sweep import Candidate, Sweep
from jaxviz.text import shape_text, size

_ARRAYS = "arrays"
_COLOURS = {_ARRAYS: theme.BLUE} | {
    part: memory.COLOURS[part] for part in (memory.RESULTS, memory.TEMPORARIES)
}
_MOST_ROWS = 24
_LONGEST = 2  # Times the capacity.


def draw_candidates(
    sweep: Sweep, selected: tuple[int, ...] | None = None
) -> tuple[theme.Drawing, tuple[Candidate, ...]]:
    shown = sweep.candidates[:_MOST_ROWS]
    run = next((candidate.run for candidate in shown if candidate.run), None)
    facts = []
    if any(candidate.run and candidate.run.seconds for candidate in shown):
        facts.append("Times are lower-bound estimates.")
    if len(shown) < len(sweep.candidates):
        facts.append(f"The first {len(shown)} of {len(sweep.candidates):,} are drawn.")
    end = math.inf
    if sweep.hardware and any(candidate.fits for candidate in shown):
        end = _LONGEST * sweep.hardware.memory_bytes  # Those that fit must stay legible.
    if any(candidate.total_bytes > end for candidate in shown):
        facts.append(f"Bars are cut off at {size(end)}.")
    bars = []
    for candidate in shown:
        parts = {_ARRAYS: candidate.max_bytes} | memory.step_parts(candidate.run)
        text = candidate_text(candidate)
        if run and not candidate.run:
            text += ", not compiled"
        bars.append(Bar(shape_text(candidate.shape), parts, text, candidate.fits is False))
    title = f"Memory on each device for {' × '.join(sweep.axes)}, best first"
    drawing = draw_bars(
        theme.heading(title, [memory.counted(run), " ".join(facts)], 120),
        bars,
        _COLOURS,
        size,
        end=end,
        limit=memory.capacity(sweep.hardware),
        selected=next((n for n, c in enumerate(shown) if c.shape == selected), None),
    )
    return drawing, shown
