"""Choosing a compiler and a process for a job, and saying where the result is not to be trusted."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxviz.checks.report import Finding
from jaxviz.compiler import backends, dump
from jaxviz.compiler.backends import CPU, CUDA, Job, Outcome
from jaxviz.compiler.context import Context
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.stand_ins import RAGGED_ALL_TO_ALL
from jaxviz.compiler.stopping import Stopped
from jaxviz.compiler.worker import CompilerCrash, Worker, read_result
from jaxviz.hardware import cuda_plugin

# `custom_partitioning` has XLA call back into Python functions, which only this process has.
_CALLS_BACK = "CustomSPMDPartitioning"
_DRIFT_UNKNOWN = (
    "Not checked: whether results are placed like the arguments that they replace. With the CUDA "
    "compiler that needs JAX 0.10."
)
_OFFLOAD_IGNORED = (
    "The step offloads values to host memory. The CPU compiler ignores that, and counts them "
    "among the temporaries, so it cannot tell whether the step fits."
)


def with_best_compiler(
    using: Callable[[str, str], DryRun], chosen: str | None, is_for_gpus: bool
) -> DryRun:
    """`using` takes the compiler's name, and the reason why it is not the better one."""
    if chosen == CUDA and not cuda_plugin.installed():
        raise ModuleNotFoundError(
            "The CUDA compiler is not installed. On Linux, install jaxviz-explorer with its "
            "cuda-compiler extra, which needs no GPU. Or pass compiler='cpu'."
        )
    if chosen or not is_for_gpus or not cuda_plugin.installed():
        return using(chosen or CPU, "")
    try:
        return using(CUDA, "")
    except (Stopped, CompilerCrash, dump.TemporaryFolderError):
        raise
    except Exception as error:  # Some operations need a real GPU. A faulty step fails again below.
        reason = str(error).strip().partition("\n")[0][:200]
    return using(CPU, f"The CUDA compiler could not compile this step: {reason}")


def run(job: Job, worker: Worker, stop: threading.Event | None) -> tuple[dump.Dump, Outcome]:
    if _CALLS_BACK not in job.kernels:
        return worker.compile(job, stop)
    with dump.temporary_folder() as folder:
        outcome = backends.compile_job(job, folder)
        return read_result(folder, outcome), outcome


def with_caveats(
    context: Context, outcome: Outcome, stood_in: Sequence[str], offloads: bool
) -> Context:
    """`stood_in` has a sentence for each stand-in that went in while the step was lowered."""
    unknown = [
        f"The foreign function {name!r} is compiled as an opaque call. Its inputs and results "
        "count. Its FLOPs, and any traffic or scratch memory of its own, are left out."
        for name in outcome.unknown_kernels
    ]
    fix = "allow for what is left out, or measure on the hardware and open that with jv.read_dump."
    notes = [Finding("stand-in", "note", (), note, fix) for note in [*stood_in, *unknown]]
    unread = ["ragged-all-to-all"] if RAGGED_ALL_TO_ALL in stood_in else []
    if context.compiler == CPU and offloads:
        fix = "compile for a GPU with the cuda-compiler extra, or open a real job's dump."
        notes.append(Finding("partly-checked", "note", (), _OFFLOAD_IGNORED, fix))
        context = replace(context, fit_unknown=_OFFLOAD_IGNORED)
    if context.successors and context.mesh.size > 1 and not outcome.outputs:
        context = replace(context, note=f"{context.note} {_DRIFT_UNKNOWN}".strip())
    return replace(context, findings=[*context.findings, *notes], unread=unread)
