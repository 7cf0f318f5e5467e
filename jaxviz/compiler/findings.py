"""What is wrong with a dry run's result."""

from collections.abc import Iterator

from jaxviz.checks.report import Finding
from jaxviz.compiler import gathers
from jaxviz.compiler.backends import CUDA
from jaxviz.compiler.result import DryRun
from jaxviz.planning import memory
from jaxviz.text import listed, size


def judge(run: DryRun) -> list[Finding]:
    """`run.findings` holds the plan's own warnings so far."""
    large = gathers.findings(run.collectives, run.placement, run.hardware)
    return [*_memory_findings(run), *run.findings, *large, *_gaps(run)]


def _memory_findings(run: DryRun) -> list[Finding]:
    if run.hardware is None or run.fits:
        return []
    if state := memory.state_findings(run.placement, run.hardware):
        return state
    what = (
        f"The step takes {size(run.total_bytes)} a device, of which {size(run.temp_bytes)} "
        f"are temporaries and {size(run.output_bytes)} results"
    )
    fix = (
        "give each device less of the batch. If the step does not yet, hold activations to the "
        "batch's axes with jax.lax.with_sharding_constraint, and wrap layers in jax.checkpoint."
    )
    if run.total_bytes - run.output_bytes <= run.hardware.memory_bytes:
        fix = "let the results reuse the state's memory: pass donate_argnums, here and to jit."
    held = run.argument_bytes + run.output_bytes
    is_sure = run.compiler == CUDA or held > run.hardware.memory_bytes
    return [memory.over_memory(what, run.hardware, fix, "error" if is_sure else "warning")]


def _gaps(run: DryRun) -> Iterator[Finding]:
    if open_ended := [c for c in run.collectives if c.count is None]:
        where = listed(list(dict.fromkeys(f"{c.kind} at {c.source}" for c in open_ended)))
        message = (
            f"The count is unknown for {where}: a loop or a branch depends on the data. "
            "Totals take each such collective once."
        )
        fix = "for a full count, use lax.scan, or a fori_loop with fixed bounds."
        yield Finding("partly-checked", "note", (), message, fix)
    if run.unread:
        message = f"Left out of the traffic, since it could not be read: {listed(run.unread)}."
        fix = "allow for it by hand. The memory figures are not affected."
        yield Finding("partly-checked", "note", (), message, fix)
