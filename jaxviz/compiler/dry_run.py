"""`jv.dry_run`: compile a step for a planned mesh, and run nothing."""

import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxviz.compiler import arrangement, backends, reading
from jaxviz.compiler.arrangement import Arrangement
from jaxviz.compiler.backends import CPU, CUDA
from jaxviz.compiler.context import Context
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import Step
from jaxviz.hardware import cuda_plugin
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.planning import execution
from jaxviz.planning.plan import Plan

_NAMES_A_MESH = (
    "The step names its own mesh or closes over a placed array, so it cannot be compiled for this "
    "mesh. Pass it without jit's in_shardings and out_shardings (step.__wrapped__), use bare "
    "specs in with_sharding_constraint, leave mesh= out of shard_map, and pass arrays as arguments."
)


def dry_run(
    fn: Callable[..., Any],
    *args: Any,
    plan: Plan | None = None,
    hardware: HardwareLike = None,
    out_specs: Any = None,
    donate_argnums: int | Iterable[int] = (),
    compiler: str | None = None,
) -> DryRun:
    """Compile `fn(*args)` for a mesh, and report its memory and its collectives.

    Nothing is executed, so the arguments may be abstract and the devices absent.

    Args:
        fn: The step to compile.
        *args: Its arguments. Each leaf's path starts with the name of its parameter.
        plan: Where the arguments go. Without one, they keep their own shardings.
        hardware: A preset's name or a `Hardware`. Needed for `fits` and for times.
        out_specs: Specs for the result, as a prefix tree. None leaves a part to the compiler.
        donate_argnums: As for `jax.jit`.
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
    step = Step(fn, args, out_specs, donate_argnums)
    return compile_step(step, plan, as_hardware(hardware), compiler)


def compile_step(
    step: Step, plan: Plan | None, hardware: Hardware | None, compiler: str | None
) -> DryRun:
    chosen = as_compiler(compiler)
    where = arrangement.as_they_are(step) if plan is None else arrangement.as_planned(step, plan)
    real = arrangement.real_devices(step, where.mesh)
    platform = real[0].platform if real else None

    def using(name: str, note: str = "") -> DryRun:
        on_real = platform == {CPU: "cpu", CUDA: "gpu"}[name]
        devices = real if on_real else backends.devices_for(name, where.mesh.size)
        mesh = execution.mesh_on(where.mesh, devices)
        dump = backends.compile_lowered(name, _lower(step, where, mesh, name))
        context = Context(
            placement=step.placed(where.shardings(mesh.abstract_mesh)),
            mesh=where.mesh,
            hardware=hardware,
            compiler=name,
            target=devices[0].device_kind,
            note=note,
            findings=where.findings,
        )
        return reading.read(dump, context)

    for_gpus = (hardware.platform if hardware else platform) == "gpu"
    if chosen or not for_gpus or not cuda_plugin.installed():
        return using(chosen or CPU)
    try:
        return using(CUDA)
    except Exception as error:  # Some operations need a real GPU. A faulty step fails again below.
        reason = str(error).strip().partition("\n")[0][:200]
    return using(CPU, f"The CUDA compiler could not compile this step: {reason}")


def as_compiler(given: str | None) -> str | None:
    name = None if given is None else str(given).strip().lower()
    if name not in (None, CPU, CUDA):
        raise ValueError(f"There is no compiler {given!r}. Choose 'cpu' or 'cuda'.")
    return name


def _lower(step: Step, where: Arrangement, mesh: Mesh, compiler: str) -> jax.stages.Lowered:
    try:
        lowered = step.lower(mesh, where.shardings(mesh), compiler)
    except (TypeError, ValueError) as error:
        if re.search("incompatible devices|context mesh", str(error)):
            cause = textwrap.shorten(str(error), 250, placeholder=" …")
            raise ValueError(f"{_NAMES_A_MESH} JAX says: {cause}") from None
        if re.search("[Tt]race[rd]", str(error)):
            error.add_note("Arguments are all traced. Fix static ones with functools.partial.")
        raise
    # If the step names another shape of the same devices, JAX raises nothing and reshards to it.
    if mesh.size <= jax.device_count(CPU if compiler == CPU else None):
        for axes in re.findall(r"sdy\.mesh @\S+ = <\[(.*?)\]", lowered.as_text()):
            sizes = {name: int(size) for name, size in re.findall(r'"(.*?)"=(\d+)', axes)}
            if sizes.keys() == where.mesh.sizes.keys() and sizes != where.mesh.sizes:
                raise ValueError(_NAMES_A_MESH)
    return lowered
