"""From a lowered step to a compile: the job, its compiler, and the process that runs it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jaxviz._jax_internals import cuda_plugin
from jaxviz.checks.report import Finding
from jaxviz.placement.specs import padded, splitting_axes
from jaxviz.steps.compiling import backends, dump
from jaxviz.steps.compiling.backends import CPU, CUDA, CompileResult, Job, custom_calls
from jaxviz.steps.compiling.dump import Context
from jaxviz.steps.compiling.worker import CompilerCrash, Worker, read_result
from jaxviz.steps.lowering.stand_ins import RAGGED_ALL_TO_ALL
from jaxviz.steps.run import DryRun
from jaxviz.steps.stopping import Stopped

_CONFIG = (
    "jax_use_shardy_partitioner",
    "jax_compiler_enable_remat_pass",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
    "jax_memory_fitting_effort",
    "jax_exec_time_optimization_effort",
)


def job_for(lowered: jax.stages.Lowered, compiler: str, options: Mapping[str, Any]) -> Job:
    module: Any = lowered.compiler_ir()
    main: Any = mlir.ir.SymbolTable(module.operation)["main"]
    called, offloads = set(), False
    for call in custom_calls(module):
        called.add(name := call.attributes["call_target_name"].value)
        if name == "annotate_device_placement":
            offloads |= "_host" in str(call.attributes["mhlo.frontend_attributes"])
    return Job(
        module=mlir.module_to_bytecode(module),
        compiler=compiler,
        devices=module.operation.attributes["mhlo.num_partitions"].value,
        open_inputs=_open(main, "arg_attrs", len(main.type.inputs)),
        open_outputs=_open(main, "res_attrs", len(main.type.results)),
        kernels=frozenset(called),
        offloads=offloads,
        config={name: value for name, value in jax.config.values.items() if name in _CONFIG},
        options=options,
    )


def _open(main: Any, side: str, number: int) -> list[bool]:
    """Which of the function's inputs, or results, have a sharding that is left to the compiler."""
    if side not in main.attributes:
        return [True] * number
    found = []
    for attributes in main.attributes[side]:
        keys = [key for key in ("sdy.sharding", "mhlo.sharding") if key in attributes]
        found.append(not keys or "?" in str(attributes[keys[0]]))
    return found


def placed_as(chosen: Sequence[Any], structs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """`structs` with the shardings that XLA chose for them. On one device it chooses none."""
    if not chosen:
        return list(structs)
    pairs = zip(chosen[len(chosen) - len(structs) :], structs, strict=True)  # Effects come first.
    return [struct.update(sharding=_as_named(sharding, struct)) for sharding, struct in pairs]


def _as_named(chosen: Any, argument: jax.ShapeDtypeStruct) -> NamedSharding:
    own, rank = argument.sharding, argument.ndim
    try:
        [spec] = parse_flatten_op_sharding(chosen, own.mesh)
    except Exception:  # XLA can split a result in a way that has no spec on this mesh.
        return own
    entries = (padded(tuple(x)[:rank], rank) for x in (spec, own.spec))
    new, old = (splitting_axes(x, own.mesh.shape) for x in entries)
    return own if new == old else own.update(spec=spec)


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


def run(job: Job, worker: Worker, stop: threading.Event | None) -> tuple[dump.Dump, CompileResult]:
    if _CALLS_BACK not in job.kernels:
        return worker.compile(job, stop)
    with dump.temporary_folder() as folder:
        outcome = backends.compile_job(job, folder)
        return read_result(folder, outcome), outcome


def with_caveats(
    context: Context, outcome: CompileResult, stood_in: Sequence[str], offloads: bool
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
