"""`jv.sweep`: every shape of a plan's axes for one device count."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import structs
from tqdm.auto import tqdm

from jaxviz.compiler.dry_run import as_compiler, compile_step
from jaxviz.compiler.dump import TemporaryFolderError
from jaxviz.compiler.step import PerMesh, Step
from jaxviz.compiler.stopping import Stopped
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import problems, used_axes
from jaxviz.planning import assignment, execution
from jaxviz.planning.plan import Plan, require_plan
from jaxviz.search.ranking import failure, ranked
from jaxviz.search.results import Candidate, Sweep
from jaxviz.search.shapes import as_devices, as_fixed, swept_shapes


def sweep(
    tree: Any,
    plan: Plan,
    *,
    devices: int | None = None,
    hardware: HardwareLike = "h100",
    step: Callable[..., Any] | None = None,
    out_specs: Any = None,
    donate_argnums: int | Iterable[int] = (),
    compiler: str | None = None,
    fixed: Mapping[str, int] | None = None,
) -> Sweep:
    """Try a plan's rules on every shape of its mesh axes, and rank the shapes.

    Args:
        tree: The arrays, or a `Step`. With `step`, its arguments: a tuple, a dict by name, or the
            only one.
        plan: The axes and the rules.
        devices: The number of devices in each shape. The default is the plan's.
        hardware: A preset's name, a `Hardware` or None.
        step: A function. Each shape that can hold its arguments then gets a dry run of it.
        out_specs: As for `jv.dry_run`.
        donate_argnums: As for `jv.dry_run`.
        compiler: As for `jv.dry_run`.
        fixed: The sizes of axes that are not to vary, such as `{"stage": 1}`.

    Returns:
        A sweep. With a step, its `candidates` are ranked by estimated step time. Without one
        they are only sorted by the memory of the arrays, which does not say which is best.

    Example:
        >>> tree = {"w": jax.ShapeDtypeStruct((4096, 48), "float32")}
        >>> plan = jv.Plan("data=4, model=2", {"w": P(None, "model")})
        >>> dict(jv.sweep(tree, plan, devices=64).candidates[0].plan.mesh)
        {'data': 4, 'model': 16}
    """
    if step is None and not isinstance(tree, Step):
        return by_memory(inspect(tree), plan, devices, as_hardware(hardware), fixed)
    compiler = as_compiler(compiler)
    prepared = Step.taking(step, tree, out_specs, donate_argnums)
    found = by_memory(prepared, plan, devices, as_hardware(hardware), fixed)
    return with_runs(found, prepared, compiler, progress_bar)


def progress_bar(candidates: list[Candidate]) -> Iterable[Candidate]:
    return tqdm(candidates, "Compiling", unit="mesh", leave=False)


def by_memory(
    source: Placement | Step,
    plan: Plan,
    devices: int | None,
    hardware: Hardware | None,
    fixed: Mapping[str, int] | None = None,
) -> Sweep:
    names = require_plan(plan).device_mesh.axis_names
    devices = as_devices(plan.device_mesh.size if devices is None else devices)
    fixed = as_fixed(fixed, names)
    placement = source.on(plan.device_mesh, hardware).arrays if isinstance(source, Step) else source
    # Every size divides by 1, so an error on this mesh is one that no shape can mend.
    lone = plan.reshaped((1,) * len(names))
    warnings = execution.require_valid(lone, placement).findings
    alike = assignment.preview(lone, placement).alike
    used = {axis for info in alike for axis in used_axes(info.entries)}
    candidates, rejected = [], {}
    for shape in swept_shapes(devices, plan.mesh, used, fixed):
        reshaped, held = plan.reshaped(shape), 0
        mesh = reshaped.device_mesh
        if isinstance(source, PerMesh):  # Its arguments' shapes and specs may depend on the mesh.
            try:
                alike = assignment.preview(lone, source.on(mesh, hardware).arrays).alike
            except Exception as error:
                rejected[shape] = failure(error)
                continue
        for info, paths in alike.items():
            if not info.holder:
                continue
            if found := problems(info.shape, info.entries, mesh.sizes):
                rejected[shape] = f"{paths[0]}: {found[0].message}"
                break
            held += len(paths) * structs.replace(info, mesh=mesh).shard_bytes
        else:
            fits = held <= hardware.memory_bytes if hardware else None
            candidates.append(Candidate(reshaped, held, fits))
    return Sweep(ranked(candidates), tuple(rejected.items()), hardware, names, devices, warnings)


def with_runs(
    found: Sweep,
    step: Step,
    compiler: str | None,
    progress: Callable[[list[Candidate]], Iterable[Candidate]],
    stop: threading.Event | None = None,
) -> Sweep:
    """Give a dry run to each candidate whose arrays fit.

    If `progress` ends early, `stop` is set or the user interrupts, the runs made so far are kept.
    """
    candidates = {candidate.shape: candidate for candidate in found.candidates}
    rejected, errors = dict(found.rejections), []
    todo = [candidate for candidate in found.candidates if candidate.fits is not False]
    with suppress(KeyboardInterrupt):
        for candidate in progress(todo):
            try:
                run = compile_step(step, candidate.plan, found.hardware, compiler, stop)
                candidates[candidate.shape] = replace(candidate, fits=run.fits, run=run, step=step)
            except Stopped:
                break
            except TemporaryFolderError:  # No fault of this shape, which might be the best.
                raise
            except Exception as error:  # A step may suit one shape and not another.
                errors.append(error)
                rejected[candidate.shape] = failure(error)
                del candidates[candidate.shape]
    if errors and len(errors) == len(todo):
        raise errors[0]
    order = ranked(candidates.values())
    return replace(found, candidates=order, rejections=tuple(rejected.items()))
