"""The verdicts on a compiled step. `judge` gathers them, and names what could not be checked."""

from collections.abc import Iterator

from jaxviz.checks.report import Finding, merged
from jaxviz.planning.assignment import fraction_findings
from jaxviz.steps.dump import DumpContext
from jaxviz.steps.findings import memory_use, partitioning
from jaxviz.steps.hlo import Donations, Evidence
from jaxviz.steps.records import RunRecord
from jaxviz.text import listed


def judge(run: RunRecord, context: DumpContext, evidence: Evidence) -> list[Finding]:
    """Every finding of a run whose `findings` so far are the plan's own warnings."""
    donations = evidence.donations or Donations(results=(), unreused=(), updates={})
    return [
        *memory_use.over_memory(run, context, evidence),
        *fraction_findings("The step takes", run.total_bytes if run.fits else 0, run.hardware),
        *run.findings,
        *partitioning.repeated_work(run, evidence),
        *partitioning.large_gathers(run, evidence),
        *merged(memory_use.drifts(context, donations)),
        *merged(memory_use.unused_donations(context, donations)),
        *memory_use.large_constants(run, evidence),
        *_gaps(run, evidence),
    ]


def _gaps(run: RunRecord, evidence: Evidence) -> Iterator[Finding]:
    open_ended = [f"{c.kind} at {c.source}" for c in run.collectives if c.count is None]
    open_ended += [f"the matmul at {work.source}" for work in run.work if not work.is_sure]
    if open_ended:
        message = (
            f"The count is unknown for {listed(list(dict.fromkeys(open_ended)))}: a loop or a "
            "branch depends on the data. Totals count each of these once."
        )
        fix = "for a full count, use lax.scan, or a fori_loop with fixed bounds."
        yield Finding("partly-checked", "note", (), message, fix)
    if run.unread or evidence.skipped:
        parts = [f"the traffic of {operation}" for operation in run.unread]
        parts += [skipped.description for skipped in evidence.skipped]
        message = f"Left out, since it could not be read: {listed(parts)}."
        fix = "allow for it by hand. XLA's totals of memory are not affected."
        yield Finding("partly-checked", "note", (), message, fix)
