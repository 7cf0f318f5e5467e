"""`jv.sweep`: every shape of a plan's axes for one device count."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any

from msgspec import structs
from tqdm.auto import tqdm

from jaxviz import limits
from jaxviz.checks.report import Finding
from jaxviz.compiler.dry_run import as_compiler, compile_step
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import PerMesh, Step
from jaxviz.compiler.stopping import Stopped
from jaxviz.display import Illustrated, pictures
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import problems, used_axes
from jaxviz.planning import assignment, execution
from jaxviz.planning.plan import Plan, require_plan
from jaxviz.search.shapes import swept_shapes

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Candidate:
    """One valid shape of a sweep's mesh.

    Attributes:
        plan: The sweep's plan, on this shape.
        max_bytes: What the arrays take on a device.
        fits: Whether the hardware holds `total_bytes`; None without hardware.
        run: The dry run, if one was made.

    Example:
        >>> plan = jv.Plan("data=4, model=2", {"w": P("model")})
        >>> best = jv.sweep({"w": np.ones((8, 8), "float32")}, plan).candidates[0]
        >>> best.shape, best.max_bytes
        ((1, 8), 32)
    """

    plan: Plan
    max_bytes: int
    fits: bool | None
    run: DryRun | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        """The size of each mesh axis."""
        return self.plan.device_mesh.axis_sizes

    @property
    def total_bytes(self) -> int:
        """What the dry run takes on a device, or without one `max_bytes`."""
        return self.run.total_bytes if self.run else self.max_bytes


@dataclass(frozen=True, repr=False)
class Sweep(Illustrated):
    """Every shape of a plan's mesh, from `jv.sweep`.

    Attributes:
        candidates: The valid shapes, best first.
        rejections: The items of `rejected`.
        hardware: What memory and times are held against, or None.
        axes: The names of the mesh axes.
        devices: The number of devices in each shape.
        warnings: The plan's findings, which hold for every shape.

    Example:
        >>> found = jv.sweep({"w": np.ones((4, 4))}, jv.Plan("data=4, model=2", {"w": P("model")}))
        >>> list(found.rejected)
        [(1, 8)]
    """

    candidates: tuple[Candidate, ...]
    rejections: tuple[tuple[Shape, str], ...]
    hardware: Hardware | None
    axes: tuple[str, ...]
    devices: int
    warnings: Sequence[Finding]

    @property
    def rejected(self) -> Mapping[Shape, str]:
        """Why each invalid shape fails."""
        return MappingProxyType(dict(self.rejections))

    def figure(self) -> Any:
        """Draw the candidates' memory against capacity, best first.

        Returns:
            A plotly figure, or None if no shape is valid.

        Example:
            >>> figure = jv.sweep({"w": np.ones((8, 8))}, jv.Plan("data=4, model=2")).figure()
        """
        return next(iter(pictures(self)), None)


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
) -> Sweep:
    """Try a plan's rules on every shape of its mesh axes, and rank the shapes.

    Args:
        tree: The arrays, or a `Step`. With `step`, its arguments: a tuple, a dict by name, or the
            only one.
        plan: The axes and the rules.
        devices: The number of devices in each shape. The default is the plan's.
        hardware: A preset's name, a `Hardware` or None.
        step: A function. Each shape whose arrays fit then gets a dry run of it.
        out_specs: As for `jv.dry_run`.
        donate_argnums: As for `jv.dry_run`.
        compiler: As for `jv.dry_run`.

    Returns:
        A sweep. Its `candidates` are ranked by memory, or with a step by communication time.

    Example:
        >>> tree = {"w": jax.ShapeDtypeStruct((4096, 48), "float32")}
        >>> plan = jv.Plan("data=4, model=2", {"w": P(None, "model")})
        >>> dict(jv.sweep(tree, plan, devices=64).candidates[0].plan.mesh)
        {'data': 4, 'model': 16}
    """
    if step is None and not isinstance(tree, Step):
        return by_memory(inspect(tree), plan, devices, as_hardware(hardware))
    compiler = as_compiler(compiler)
    prepared = Step.taking(step, tree, out_specs, donate_argnums)
    found = by_memory(prepared, plan, devices, as_hardware(hardware))
    return with_runs(found, prepared, compiler, progress_bar)


def progress_bar(candidates: list[Candidate]) -> Iterable[Candidate]:
    return tqdm(candidates, "Compiling", unit="mesh", leave=False)


def by_memory(
    source: Placement | Step, plan: Plan, devices: int | None, hardware: Hardware | None
) -> Sweep:
    names = require_plan(plan).device_mesh.axis_names
    devices = plan.device_mesh.size if devices is None else devices
    if not isinstance(devices, Integral) or devices < 1:
        raise ValueError(f"devices is {devices!r}. Give a whole number from 1, such as 512.")
    devices = int(devices)
    limits.require(devices, limits.DEVICES, "devices", "Use a smaller mesh.")
    placement = source.on(plan.device_mesh, hardware).arrays if isinstance(source, Step) else source
    # Every size divides by 1, so an error on this mesh is one that no shape can mend.
    lone = plan.reshaped((1,) * len(names))
    warnings = execution.require_valid(lone, placement).findings
    alike = assignment.preview(lone, placement).alike
    used = {axis for info in alike for axis in used_axes(info.entries)}
    shapes = list(itertools.islice(swept_shapes(devices, plan.mesh, used), limits.SWEPT_SHAPES + 1))
    limits.require(len(shapes), limits.SWEPT_SHAPES, "or more shapes", "Use fewer axes.")
    candidates, rejected = [], {}
    for shape in shapes:
        reshaped, held = plan.reshaped(shape), 0
        mesh = reshaped.device_mesh
        if isinstance(source, PerMesh):  # Its arguments' shapes and specs may depend on the mesh.
            try:
                alike = assignment.preview(lone, source.on(mesh, hardware).arrays).alike
            except Exception as error:
                rejected[shape] = _failure(error)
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
    return Sweep(_ranked(candidates), tuple(rejected.items()), hardware, names, devices, warnings)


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
                candidates[candidate.shape] = replace(candidate, fits=run.fits, run=run)
            except Stopped:
                break
            except Exception as error:  # A step may suit one shape and not another.
                errors.append(error)
                rejected[candidate.shape] = _failure(error)
                del candidates[candidate.shape]
    if errors and len(errors) == len(todo):
        raise errors[0]
    ranked = _ranked(candidates.values())
    return replace(found, candidates=ranked, rejections=tuple(rejected.items()))


def _failure(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0][:300]
    return f"The step fails. {type(error).__name__}: {reason}"


def all_timed(candidates: Iterable[Candidate]) -> bool:
    return all(c.run.seconds is not None for c in candidates if c.run)


def _ranked(candidates: Collection[Candidate]) -> tuple[Candidate, ...]:
    is_timed = all_timed(candidates)

    def rank(candidate: Candidate) -> tuple[bool, bool, float, int]:
        run, is_over = candidate.run, candidate.fits is False
        traffic: float = 0
        if run and not is_over:
            traffic = (run.seconds or 0) if is_timed else run.traffic_bytes
        return is_over, run is None, traffic, candidate.total_bytes

    return tuple(sorted(candidates, key=rank))
