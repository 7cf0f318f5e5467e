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
    facts = (
        ["Times are lower-bound estimates."] if any(c.run and c.run.seconds for c in shown) else []
    )
    if len(shown) < len(sweep.candidates):
        facts.append(f"The first {len(shown)} of {len(sweep.candidates):,} are drawn.")
    end = math.inf
    if sweep.hardware and any(
        candidate.fits for candidate in shown
    ):  # Those that fit must stay legible.
        end = _LONGEST * sweep.hardware.memory_bytes
    if any(candidate.total_bytes > end for candidate in shown):
        facts.append(f"Bars are cut off at {size(end)}.")
    bars = [
        Bar(
            shape_text(candidate.shape),
            {_ARRAYS: candidate.max_bytes} | memory.step_parts(candidate.run),
            candidate_text(candidate) + ", not compiled" * bool(run and not candidate.run),
            candidate.fits is False,
        )
        for candidate in shown
    ]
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
