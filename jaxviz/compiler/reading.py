"""From what a compile left to a judged `DryRun`."""

from dataclasses import replace

from jaxviz.compiler.context import Context
from jaxviz.compiler.dump import Dump, Totals
from jaxviz.compiler.findings import judge
from jaxviz.compiler.hlo import collectives
from jaxviz.compiler.result import DryRun


def read(dump: Dump, context: Context) -> DryRun:
    """Call this in the user's process, which alone has the text of notebook cells."""
    # The CPU compiler widens bf16 to f32, so its module is read right after partitioning.
    is_final = context.compiler != "cpu" or not dump.partitioned
    text = dump.finished if is_final else dump.partitioned
    found, unread = collectives.read(text, context.mesh, context.hardware, is_final=is_final)
    totals = dump.totals or Totals(0, 0, 0)
    offloaded = sum(x.shard_bytes for x in context.placement if x.memory_kind != "device")
    run = DryRun(
        context.findings,
        placement=context.placement,
        mesh=context.mesh,
        hardware=context.hardware,
        compiler=context.compiler,
        target=context.target,
        note=context.note,
        argument_bytes=totals.arguments - offloaded,
        output_bytes=totals.outputs,
        temp_bytes=totals.temporaries,
        collectives=tuple(found),
        unread=tuple(unread),
        fit_unknown=context.fit_unknown,
    )
    return replace(run, findings=judge(run))
