"""`jv.dry_run`: compile a step for a planned mesh, and run nothing."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxviz.compiler import (
    arrangement,
    compiling,
    jobs,
    lowering,
    reading,
    stages,
    stopping,
    worker,
)
from jaxviz.compiler.arrangement import Arrangement
from jaxviz.compiler.backends import CPU, CUDA, Outcome
from jaxviz.compiler.call import Call
from jaxviz.compiler.context import Context
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import Step
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.reader import read_items
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan, require_plan


def dry_run(
    fn: Callable[..., Any] | Step | jax.stages.Lowered | jax.stages.Compiled,
    *args: Any,
    plan: Plan | None = None,
    hardware: HardwareLike = None,
    out_specs: Any = None,
    donate_argnums: int | Iterable[int] = (),
    compiler: str | None = None,
) -> DryRun:
    """Compile `fn(*args)` for a mesh, and report its memory and its collectives.

    Nothing is executed, so the arguments may be abstract and the devices absent. XLA works in a
    process of its own: if it aborts, this raises a `RuntimeError` with its reason.

    Args:
        fn: The step to compile: a function, a `Step`, or JAX's `Lowered` or `Compiled`.
        *args: A function's arguments. Each leaf's path starts with its parameter's name.
        plan: Where the arguments go. Without one, they keep their own shardings.
        hardware: A preset's name or a `Hardware`. Needed for `fits` and for times.
        out_specs: Specs for the result, as a prefix tree. None leaves a part to the compiler.
        donate_argnums: As for `jax.jit`. By default, as the step's own `jit` says.
        compiler: "cpu" or "cuda". By default, GPU hardware gets "cuda" if that is installed.

    Returns:
        A `Report` that also has the step's bytes on a device, `fits` and `collectives`.

    Example:
        >>> batch = jax.ShapeDtypeStruct((4096, 512), "float32")
        >>> plan = jv.Plan({"data": 64}, {"batch": P("data")})
        >>> run = jv.dry_run(lambda batch: batch.mean(axis=0), batch, plan=plan)
        >>> [(c.kind, c.axes) for c in run.collectives]
        [('all-reduce', ('data',))]
    """
    if isinstance(fn, jax.stages.Lowered | jax.stages.Compiled):
        if args or plan is not None or out_specs is not None or donate_argnums not in ((), None):
            raise TypeError(
                f"A {type(fn).__name__} has its arguments, shardings and donation built in. "
                "Pass it alone, or to change them pass the function and its arguments."
            )
        if isinstance(fn, jax.stages.Lowered):
            return stages.read_lowered(fn, as_hardware(hardware), as_compiler(compiler))
        if compiler is not None:
            raise TypeError("A Compiled has had its compiler. Pass the Lowered to choose one.")
        return stages.read_compiled(fn, as_hardware(hardware))
    step = Step.taking(fn, args, out_specs, donate_argnums)
    return compile_step(step, plan, as_hardware(hardware), compiler)


def compile_step(
    step: Step,
    plan: Plan | None,
    hardware: Hardware | None,
    compiler: str | None,
    stop: threading.Event | None = None,
) -> DryRun:
    """Setting `stop` from another thread makes this raise `stopping.Stopped`."""
    chosen = as_compiler(compiler)
    with worker.borrowed() as process:  # A new one starts while the step is traced.
        step, where = stopping.unless_stopped(partial(_arranged, step, plan, hardware), stop)
        platforms = {device.platform for device in step.arrays.devices}
        is_for_gpus = hardware.platform == "gpu" if hardware else "gpu" in platforms

        def using(name: str, note: str) -> DryRun:
            lower = partial(
                lowering.lower, step, where, hardware, name, is_for_gpus or name == CUDA
            )
            program = stopping.unless_stopped(lower, stop)
            job = jobs.job_for(program.lowered, name, step.jit.compiler_options)
            dump, outcome = compiling.run(job, process, stop)
            call = program.call
            context = Context(
                placement=_placed(step, call, where),
                mesh=where.mesh,
                hardware=hardware,
                compiler=name,
                target=outcome.target,
                note=note,
                training=step.training and step.training.under(where.logical_axes),
                findings=where.findings,
                donated=frozenset(call.paths[number] for number in call.donated),
                successors=_successors(step, program, where, outcome),
            )
            context = compiling.with_caveats(context, outcome, program.notes, program.offloads)
            return stopping.unless_stopped(partial(reading.read, dump, context), stop)

        return compiling.with_best_compiler(using, chosen, is_for_gpus)


def _arranged(step: Step, plan: Plan | None, hardware: Hardware | None) -> tuple[Step, Arrangement]:
    """The step for the plan's mesh, and where its arguments go."""
    step = step.on(None if plan is None else require_plan(plan).device_mesh, hardware)
    if plan is None:
        where = arrangement.as_they_are(step.arrays, step.jit.sharding_of)
    else:
        where = arrangement.as_planned(step.arrays, plan)
    return step, step.arranged(where)


def as_compiler(given: str | None) -> str | None:
    name = None if given is None else str(given).strip().lower()
    if name not in (None, CPU, CUDA):
        raise ValueError(f"There is no compiler {given!r}. Choose 'cpu' or 'cuda'.")
    return name


def _placed(step: Step, call: Call, where: Arrangement) -> Placement:
    """The array arguments as they were compiled for."""
    structs = zip(step.slots, call.structs(where.shardings(None)), strict=True)
    placed = read_items([step.items[slot]._replace(value=struct) for slot, struct in structs])
    return step.with_roles(placed, [call.paths[n] for n in call.successors or call.donated])


def _successors(
    step: Step, program: lowering.Program, where: Arrangement, outcome: Outcome
) -> dict[str, Leaf]:
    """The next value of each array that is donated or changed in place, as XLA returns it."""
    call, arguments = program.call, where.shardings(None)
    replaced = {output: number for number, output in call.successors.items()}
    anywhere = NamedSharding(arrangement.jax_mesh(where.mesh, None), PartitionSpec())
    results = []
    for output, result in enumerate(program.lowered.out_info):
        sharding = arguments[replaced[output]] if output in replaced else anywhere
        results.append(jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding))
    results = jobs.placed_as(outcome.outputs, results)
    items = [
        step.items[step.slots[number]]._replace(value=results[output])
        for number, output in call.successors.items()
        if number in call.donated or number in call.in_place
    ]
    return read_items(items).by_path
