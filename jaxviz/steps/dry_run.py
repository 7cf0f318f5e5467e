"""`jv.dry_run`: compile a step for a planned mesh, and run nothing."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from jaxviz.checks.report import Finding
from jaxviz.hardware import cuda_plugin
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement import trees
from jaxviz.placement.reader import read_items, read_mesh
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.specs import padded, splitting_axes
from jaxviz.planning.parsing import as_mesh
from jaxviz.planning.plan import Plan, require_plan
from jaxviz.steps import arguments, compiling, dump, reading, stopping, worker
from jaxviz.steps.arguments import Arrangement, FlatCall, as_planned, as_they_are, jax_mesh
from jaxviz.steps.compiling import CompileJob, CompileResult, custom_calls
from jaxviz.steps.dump import CPU, CUDA, Dump, DumpContext, Totals
from jaxviz.steps.lowering import LoweredStep, lower
from jaxviz.steps.run import DryRun
from jaxviz.steps.stand_ins import RAGGED_ALL_TO_ALL
from jaxviz.steps.step import AnyStep, Step
from jaxviz.steps.stopping import Stopped
from jaxviz.steps.worker import CompilerCrash, Worker, read_result

_ONE_DEVICE = as_mesh({"data": 1})


def read_lowered(lowered: Lowered, hardware: Hardware | None, chosen: str | None) -> DryRun:
    """Compile it in the worker, as it was lowered."""
    inner: Any = lowered._lowering  # noqa: SLF001
    known = inner.compile_args
    kept = sorted(known["kept_var_idx"])
    mesh = _mesh([*known["in_shardings"], *known["out_shardings"]], known["context_mesh"])
    given = [_named(sharding, mesh) for sharding in known["in_shardings"]]
    inputs = _inputs(lowered, known["all_args_info"].debug_info.arg_names)
    options = dict(inner._compiler_options_kvs)  # noqa: SLF001
    is_for_gpus = hardware.platform == "gpu" if hardware else CUDA in inner._platforms  # noqa: SLF001

    with worker.borrowed() as process:

        def using(name: str, note: str) -> DryRun:
            job = job_for(lowered, name, options)
            texts, outcome = _run(job, process, None)
            structs = [_struct(inputs[n].value, s) for n, s in zip(kept, given, strict=True)]
            placed = dict(zip(kept, placed_as(outcome.inputs, structs), strict=True))
            results = jax.tree.leaves(lowered.out_info)
            open_results = [_struct(x, _named(x.sharding, mesh)) for x in results]
            returned = placed_as(outcome.outputs, open_results)
            context = _context(lowered, inputs, placed, returned, mesh, hardware)
            context = replace(context, compiler=name, target=outcome.target, note=note)
            if not outcome.outputs:  # JAX 0.9's CUDA compiler does not tell how it placed them.
                context = replace(context, successors={})
            return reading.read(texts, with_caveats(context, outcome, (), job.offloads))

        return with_best_compiler(using, chosen, is_for_gpus)


def read_compiled(compiled: Compiled, hardware: Hardware | None) -> DryRun:
    """Nothing is compiled again, so there is only the finished program to read."""
    inner: Any = compiled._executable  # noqa: SLF001
    structure: Any = compiled.in_tree
    shardings = structure.flatten_up_to(compiled.input_shardings)
    results = jax.tree.leaves(compiled.out_info)
    mesh = _mesh([*shardings, *(result.sharding for result in results)], None)
    inputs = _inputs(compiled, inner._all_args_info.debug_info.arg_names)  # noqa: SLF001
    placed = {
        number: _struct(inputs[number].value, _named(sharding, mesh))
        for number, sharding in enumerate(shardings)
        if sharding is not None  # jit drops an argument that is not read.
    }
    returned = [_struct(result, _named(result.sharding, mesh)) for result in results]
    context = _context(compiled, inputs, placed, returned, mesh, hardware)
    [device, *_] = next(x for x in [*shardings, *(r.sharding for r in results)] if x).device_set
    name = CUDA if device.platform == "gpu" else device.platform
    texts = Dump(optimized=compiled.as_text() or "", totals=Totals.of(compiled.memory_analysis()))
    return reading.read(texts, replace(context, compiler=name, target=device.device_kind))


def _inputs(stage: Lowered | Compiled, labels: Sequence[str] | None) -> list[trees.TreeLeaf]:
    """JAX labels each leaf like `state['w']`, which tells the name of each argument."""
    args, kwargs = stage.args_info
    names, count = [], 0
    for argument in args:
        leaves = len(jax.tree.leaves(argument))
        names.append(re.split(r"[\[.]", labels[count])[0] if labels and leaves else "args")
        count += leaves
    named = {}
    for number, (name, argument) in enumerate(zip(names, args, strict=True)):
        named[name if names.count(name) == 1 else f"{name}/{number}"] = argument
    items = {id(item.value): item for item in trees.flatten(named | kwargs)[0]}
    return [items[id(leaf)] for leaf in jax.tree.leaves(stage.args_info)]


def _context(
    stage: Lowered | Compiled,
    inputs: Sequence[trees.TreeLeaf],
    placed: dict[int, jax.ShapeDtypeStruct],
    returned: Sequence[jax.ShapeDtypeStruct],
    mesh: Any,
    hardware: Hardware | None,
) -> DumpContext:
    donated = [inputs[number] for number in placed if inputs[number].value.donated]
    args, kwargs = stage.args_info
    state = [x for x in (*args, *kwargs.values()) if any(a.donated for a in jax.tree.leaves(x))]
    result = jax.tree.unflatten(stage.out_tree, returned)
    following = arguments.following(list(map(arguments.outline, state)), result)
    successors = [
        x._replace(value=following[id(x.value)]) for x in donated if id(x.value) in following
    ]
    return DumpContext(
        placement=read_items([inputs[n]._replace(value=struct) for n, struct in placed.items()]),
        mesh=read_mesh(mesh),
        hardware=hardware,
        compiler=CPU,
        target="",
        donated=frozenset(item.path for item in donated),
        successors=read_items(successors).by_path,
    )


def _mesh(shardings: Sequence[Any], context: Any) -> Any:
    """The first mesh that the program names, without its devices."""
    meshes = [getattr(sharding, "mesh", None) for sharding in shardings]
    for mesh in filter(None, [*meshes, context]):
        if not mesh.empty:
            return arguments.jax_mesh(read_mesh(mesh), None)
    return arguments.jax_mesh(_ONE_DEVICE, None)


def _named(sharding: Any, mesh: Any) -> NamedSharding:
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return NamedSharding(mesh, PartitionSpec())
    kind = None if sharding.memory_kind == "device" else sharding.memory_kind
    own = arguments.jax_mesh(read_mesh(sharding.mesh), None)
    return NamedSharding(own, PartitionSpec(*trees.plain_entries(sharding.spec)), memory_kind=kind)


def _struct(like: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def dry_run(
    fn: Callable[..., Any] | AnyStep | jax.stages.Lowered | jax.stages.Compiled,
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
            return read_lowered(fn, as_hardware(hardware), as_compiler(compiler))
        if compiler is not None:
            raise TypeError("A Compiled has had its compiler. Pass the Lowered to choose one.")
        return read_compiled(fn, as_hardware(hardware))
    step = Step.taking(fn, args, out_specs, donate_argnums)
    return compile_step(step, plan, as_hardware(hardware), compiler)


def compile_step(
    step: AnyStep,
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
            lowering = partial(lower, step, where, hardware, name, is_for_gpus or name == CUDA)
            program = stopping.unless_stopped(lowering, stop)
            job = job_for(program.lowered, name, step.jit.compiler_options)
            texts, outcome = _run(job, process, stop)
            call = program.call
            context = DumpContext(
                placement=_placed(step, call, where),
                mesh=where.mesh,
                hardware=hardware,
                compiler=name,
                target=outcome.target,
                note=note,
                workload=step.workload and step.workload.under(where.logical_axes),
                findings=where.findings,
                donated=frozenset(call.paths[number] for number in call.donated),
                successors=_successors(step, program, where, outcome),
            )
            context = with_caveats(context, outcome, program.notes, program.offloads)
            return stopping.unless_stopped(partial(reading.read, texts, context), stop)

        return with_best_compiler(using, chosen, is_for_gpus)


def _arranged(
    step: AnyStep, plan: Plan | None, hardware: Hardware | None
) -> tuple[Step, Arrangement]:
    """The step for the plan's mesh, and where its arguments go."""
    step = step.on(None if plan is None else require_plan(plan).device_mesh, hardware)
    if plan is None:
        where = as_they_are(step.arrays, step.jit.sharding_of)
    else:
        where = as_planned(step.arrays, plan)
    return step, step.arranged(where)


def as_compiler(given: str | None) -> str | None:
    name = None if given is None else str(given).strip().lower()
    if name not in (None, CPU, CUDA):
        raise ValueError(f"There is no compiler {given!r}. Choose 'cpu' or 'cuda'.")
    return name


def _placed(step: Step, call: FlatCall, where: Arrangement) -> Placement:
    """The array arguments as they were compiled for."""
    structs = zip(step.slots, call.structs(where.shardings(None)), strict=True)
    placed = read_items([step.items[slot]._replace(value=struct) for slot, struct in structs])
    return step.with_roles(placed, [call.paths[n] for n in call.successors or call.donated])


def _successors(
    step: Step, program: LoweredStep, where: Arrangement, outcome: CompileResult
) -> dict[str, Leaf]:
    """The next value of each array that is donated or changed in place, as XLA returns it."""
    call, arguments = program.call, where.shardings(None)
    replaced = {output: number for number, output in call.successors.items()}
    anywhere = NamedSharding(jax_mesh(where.mesh, None), PartitionSpec())
    results = []
    for output, result in enumerate(program.lowered.out_info):
        sharding = arguments[replaced[output]] if output in replaced else anywhere
        results.append(jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=sharding))
    results = placed_as(outcome.outputs, results)
    items = [
        step.items[step.slots[number]]._replace(value=results[output])
        for number, output in call.successors.items()
        if number in call.donated or number in call.in_place
    ]
    return read_items(items).by_path


_CONFIG = (
    "jax_use_shardy_partitioner",
    "jax_compiler_enable_remat_pass",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
    "jax_memory_fitting_effort",
    "jax_exec_time_optimization_effort",
)


def job_for(lowered: jax.stages.Lowered, compiler: str, options: Mapping[str, Any]) -> CompileJob:
    module: Any = lowered.compiler_ir()
    main: Any = mlir.ir.SymbolTable(module.operation)["main"]
    called, offloads = set(), False
    for call in custom_calls(module):
        called.add(name := call.attributes["call_target_name"].value)
        if name == "annotate_device_placement":
            offloads |= "_host" in str(call.attributes["mhlo.frontend_attributes"])
    return CompileJob(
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


def _run(
    job: CompileJob, worker: Worker, stop: threading.Event | None
) -> tuple[dump.Dump, CompileResult]:
    if _CALLS_BACK not in job.kernels:
        return worker.compile(job, stop)
    with dump.temporary_folder() as folder:
        outcome = compiling.compile_job(job, folder)
        return read_result(folder, outcome), outcome


def with_caveats(
    context: DumpContext, outcome: CompileResult, stood_in: Sequence[str], offloads: bool
) -> DumpContext:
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
