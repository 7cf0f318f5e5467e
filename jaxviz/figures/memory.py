"""What one device holds, by role, against its capacity."""

from jaxviz.compiler.backends import CUDA
from jaxviz.compiler.result import DryRun
from jaxviz.figures import theme
from jaxviz.figures.bars import Bar, Limit, draw_bars
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement import roles
from jaxviz.placement.records import Placement
from jaxviz.planning import memory
from jaxviz.text import size

RESULTS, TEMPORARIES = "results", "temporaries"
COLOURS = {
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
    parts = memory.by_role(preview)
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
        {label: COLOURS[name] for label, name in amounts.items()},
        lambda nbytes: f"{nbytes / total:.0%}",
        limit=capacity(hardware),
    )
