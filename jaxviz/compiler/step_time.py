"""A dry run's records, handed to the time model."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxviz.hardware import timing
from jaxviz.hardware.timing import Constants, Timing, Traffic

if TYPE_CHECKING:
    from jaxviz.compiler.result import DryRun


def of(run: "DryRun", constants: Constants | None = None) -> Timing | None:
    """None if a rate or a link speed is not known, or a part of the step could not be read."""
    if run.unread or run.unknown:
        return None
    traffic = [Traffic(x.price, x.count, x.axes, x.is_blocking) for x in run.collectives if x.price]
    if run.hardware is None or len(traffic) < len(run.collectives):
        return None
    found = timing.estimate(
        run.hardware,
        run.work,
        traffic,
        touched_bytes=run.touched_bytes,
        argument_bytes=run.argument_bytes + run.constant_bytes,
        constants=constants,
    )
    if found is None or run.training is None:
        return found
    peak = run.hardware.peak_flops(run.training.options["compute_dtype"]) or 1
    return replace(
        found,
        model_utilisation=run.training.model_flops / (run.mesh.size * peak * found.step_seconds),
        tokens_per_second=run.training.tokens / found.step_seconds,
    )
