"""The picture of notebook 06: a product's three layouts, and what XLA sent to get there."""

from jaxviz.compiler.result import DryRun
from jaxviz.figures.facts import traffic
from jaxviz.figures.side_by_side import Panel, draw_side_by_side
from jaxviz.figures.theme import Figure
from jaxviz.placement.records import Placement
from jaxviz.text import size


def layouts(arrays: Placement, run: DryRun) -> Figure:
    """The leaves of `arrays` side by side, under a line that names the run's collectives."""
    panels = [
        Panel(
            leaf,
            f"{leaf.path.upper()}  {leaf.info.place_text}",
            f"{leaf.info.type_text}, {size(leaf.shard_bytes)} each",
        )
        for leaf in arrays
    ]
    sent = [
        f"{c.kind} over {', '.join(map(repr, c.axes))} ({traffic(run, [c])})"
        for c in run.collectives
    ]
    title = f"XLA inserts {', then '.join(sent) or 'no collective'}"
    caption = "Tiles list their planned devices."
    caption += " Times are lower-bound estimates." * bool(run.seconds)
    return Figure(draw_side_by_side(panels, caption, title))
