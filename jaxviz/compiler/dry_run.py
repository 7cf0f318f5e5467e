"""`jv.dry_run`: compile a step for a planned mesh, and run nothing."""

import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from jaxviz.compiler import arrangement, backends
from jaxviz.compiler.arrangement import Arrangement
from jaxviz.compiler.backends import CPU, CUDA
from jaxviz.compiler.findings import judge
from jaxviz.compiler.hlo import collectives
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import Step
from jaxviz.hardware import cuda_plugin
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.records import Placement
from jaxviz.planning import execution
from jaxviz.planning.plan import Plan

_NAMES_A_MESH = (
    "The step names a mesh or holds an array on devices of its own, so it cannot be compiled for "
    "another. Pass it without jit's in_shardings and out_shardings (step.__wrapped__), use bare "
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
    """Compile `fn(*args)` for the plan's mesh, and report its memory and its collectives.

    Nothing is executed, so arguments may be abstract and the devices absent. Paths start with
    the parameter's name. Without a plan, arguments keep their own shardings. `compiler` is "cpu"
    or "cuda"; by default GPU hardware gets "cuda" where that is installed.
    """
    step = Step(fn, args, out_specs, donate_argnums)
    return compile_step(step, plan, as_hardware(hardware), compiler)


def compile_step(
    step: Step, plan: Plan | None, hardware: Hardware | None, compiler: str | None
) -> DryRun:
    chosen = as_compiler(compiler)
    where = arrangement.as_they_are(step) if plan is None else arrangement.as_planned(step, plan)
    real = arrangement.real_devices(step, where.mesh)

    def using(name: str, note: str = "") -> DryRun:
        on_real = bool(real) and real[0].platform == {CPU: "cpu", CUDA: "gpu"}[name]
        devices = real if on_real else backends.devices_for(name, where.mesh.size)
        mesh = execution.mesh_on(where.mesh, devices)
        compiled = backends.compile_lowered(name, _lower(step, where, mesh, name), devices)
        placement = step.placed(where.shardings(mesh.abstract_mesh))
        run = _read(compiled, placement, where, hardware, note)
        return replace(run, findings=judge(run))

    on_gpus = bool(real) and real[0].platform == "gpu"
    for_gpus = hardware.platform == "gpu" if hardware else on_gpus
    if chosen or not for_gpus or not cuda_plugin.installed():
        return using(chosen or CPU)
    try:
        return using(CUDA)
    except Exception as error:  # Some operations need a real GPU. A fault of the step's recurs.
        reason = str(error).strip().partition("\n")[0][:200]
    return using(CPU, f"The CUDA compiler could not compile this step: {reason}")


def _read(
    compiled: backends.Compiled,
    placement: Placement,
    where: Arrangement,
    hardware: Hardware | None,
    note: str,
) -> DryRun:
    sizes = compiled.memory
    # The CPU compiler counts arguments in host memory as the device's own.
    offloaded = sum(leaf.shard_bytes for leaf in placement if leaf.memory_kind != "device")
    is_final = compiled.compiler == CUDA
    found, unread = collectives.read(compiled.hlo, where.mesh, hardware, is_final=is_final)
    return DryRun(
        where.findings,
        placement=placement,
        mesh=where.mesh,
        hardware=hardware,
        compiler=compiled.compiler,
        target=compiled.device_kind,
        note=note,
        argument_bytes=sizes.argument_size_in_bytes + sizes.host_argument_size_in_bytes - offloaded,
        output_bytes=max(0, sizes.output_size_in_bytes - sizes.alias_size_in_bytes),
        temp_bytes=sizes.temp_size_in_bytes,
        collectives=tuple(found),
        unread=tuple(unread),
    )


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
    # JAX itself accepts another shape of the same devices, and would reshard to it in silence.
    if mesh.size <= jax.device_count(CPU if compiler == CPU else None):
        for axes in re.findall(r"sdy\.mesh @\S+ = <\[(.*?)\]", lowered.as_text()):
            sizes = {name: int(size) for name, size in re.findall(r'"(.*?)"=(\d+)', axes)}
            if sizes.keys() == where.mesh.sizes.keys() and sizes != where.mesh.sizes:
                raise ValueError(_NAMES_A_MESH)
    return lowered
