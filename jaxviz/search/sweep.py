"""`jv.sweep`: every shape of a plan's axes for one device count."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any

from tqdm.auto import tqdm

from jaxviz import limits
from jaxviz.checks.report import Finding
from jaxviz.compiler.dry_run import as_compiler, compile_step
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import Step
from jaxviz.display import Illustrated, picture
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entries, problems, ways
from jaxviz.planning import assignment, execution
from jaxviz.planning.plan import Plan, require_plan
from jaxviz.search.shapes import factorings
from jaxviz.text import count, duration, size

Shape = tuple[int, ...]
_PRINTED = 12


@dataclass(frozen=True)
class Candidate:
    """One shape. `max_bytes` is the arrays on a device; `run` is its dry run, if one was made."""

    plan: Plan
    max_bytes: int
    fits: bool | None
    run: DryRun | None = field(default=None, repr=False)

    @property
    def _shape(self) -> Shape:
        return self.plan._scheme.mesh.axis_sizes

    @property
    def _total_bytes(self) -> int:
        return self.run.total_bytes if self.run else self.max_bytes

    @property
    def _summary(self) -> str:
        parts = [size(self._total_bytes)]
        if run := self.run:
            sent = f"≥ {duration(run.seconds)}" if run.seconds else size(run._traffic_bytes)
            parts.append(f"{sent} of traffic" + " (partly counted)" * run._is_partial)
        return ", ".join(parts + ["does not fit"] * (self.fits is False))


@dataclass(frozen=True, repr=False)
class Sweep(Illustrated):
    """`candidates` are the valid shapes, best first. `rejected` says why each other one fails."""

    candidates: tuple[Candidate, ...]
    rejected: Mapping[Shape, str]
    hardware: Hardware | None
    _axes: tuple[str, ...]
    _devices: int
    _warnings: tuple[Finding, ...]

    def figure(self) -> Any:
        """The candidates' memory against capacity, best first."""
        return picture(self)

    def _facts(self) -> list[tuple[str, str]]:
        runs = [candidate.run for candidate in self.candidates if candidate.run]
        devices = count(self._devices, "device")
        if self.hardware:
            devices = f"{self._devices:,} × {self.hardware.name}"
        tried = count(len(self.candidates) + len(self.rejected), "shape")
        waiting = sum(c.fits is not False and not c.run for c in self.candidates) if runs else 0
        fitting = sum(bool(candidate.fits) for candidate in self.candidates) - waiting
        verdict = f"{len(self.candidates)} valid" + f", {fitting} fitting" * bool(self.hardware)
        verdict += f", {waiting} not compiled" * bool(waiting)
        order = "By the memory of the arrays alone: activations are not counted."
        if runs:
            order = "Those that fit come first, by a lower-bound estimate of communication time."
            if not _all_timed(self.candidates):
                order = "Those that fit come first, by bytes sent: a link speed is not known."
        facts = [("Sweep", f"{tried} of {' × '.join(self._axes)} on {devices}: {verdict}.")]
        facts += [("Order", order), *(("Compiler", run._trust) for run in runs[:1])]
        facts += [("Warning", f"{f.message} Fix: {f.fix}") for f in self._warnings[:_PRINTED]]
        shapes: dict[str, list[Shape]] = {}
        for shape, reason in self.rejected.items():
            shapes.setdefault(reason, []).append(shape)
        for reason, (first, *rest) in itertools.islice(shapes.items(), _PRINTED):
            facts.append(
                (f"Not {shape_text(first)}" + f" or {len(rest)} more" * bool(rest), reason)
            )
        if len(shapes) > _PRINTED:
            facts.append(("…", "See .rejected for the other invalid shapes."))
        return facts

    def __repr__(self) -> str:
        lines = [f"{name}: {fact}" for name, fact in self._facts()]
        lines += [f"  {shape_text(c._shape)}: {c._summary}" for c in self.candidates[:_PRINTED]]
        return "\n".join(lines + ["  …"] * (len(self.candidates) > _PRINTED))


def shape_text(shape: Shape) -> str:
    return " × ".join(map(str, shape))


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
    """Try the plan's rules on every shape of its axes that has `devices` devices.

    With `step`, `tree` holds its arguments: a tuple, a dict by parameter name, or the only one.
    Each shape whose arrays fit then gets a dry run, with the options that follow.
    """
    if step is None:
        return by_memory(inspect(tree), plan, devices, as_hardware(hardware))
    compiler = as_compiler(compiler)
    prepared = Step.taking(step, tree, out_specs=out_specs, donate_argnums=donate_argnums)
    found = by_memory(prepared.placement, plan, devices, as_hardware(hardware))
    return with_runs(found, prepared, compiler, progress_bar)


def progress_bar(candidates: list[Candidate]) -> Iterable[Candidate]:
    return tqdm(candidates, "Compiling", unit="mesh", leave=False)


def by_memory(
    placement: Placement, plan: Plan, devices: int | None, hardware: Hardware | None
) -> Sweep:
    scheme = require_plan(plan)._scheme
    names = scheme.mesh.axis_names
    devices = scheme.mesh.size if devices is None else devices
    if not isinstance(devices, Integral) or devices < 1:
        raise ValueError(f"devices is {devices!r}. Give a whole number from 1, such as 512.")
    devices = int(devices)
    limits.require(devices, limits.DEVICES, "devices", "Use a smaller mesh.")
    shapes = list(itertools.islice(factorings(devices, len(names)), limits.SWEPT_SHAPES + 1))
    limits.require(len(shapes), limits.SWEPT_SHAPES, "or more shapes", "Use fewer axes.")
    # On a mesh of one device, only what no shape can mend is left: a rank, an unknown axis.
    lone = replace(scheme, mesh=replace(scheme.mesh, axis_sizes=(1,) * len(names)))
    warnings = execution.require_valid(lone, placement).findings
    kinds: Counter[tuple[Shape, Entries, int]] = Counter()
    examples: dict[tuple[Shape, Entries, int], str] = {}
    for leaf in assignment.preview(lone, placement):
        if (info := leaf.info).holder:
            kind = (info.shape, info.entries, info.item_bits)
            kinds[kind] += 1
            examples.setdefault(kind, leaf.path)
    candidates, rejected = [], {}
    for shape in shapes:
        sizes, held = dict(zip(names, shape, strict=True)), 0
        for kind, number in kinds.items():
            lengths, entries, bits = kind
            tiles = [ways(entry, sizes) for entry in entries]
            if any(length % n for length, n in zip(lengths, tiles, strict=True)):
                rejected[shape] = (
                    f"{examples[kind]}: {problems(lengths, entries, sizes)[0].message}"
                )
                break
            held += number * -(-math.prod(lengths) // math.prod(tiles) * bits // 8)
        else:
            fits = held <= hardware.memory_bytes if hardware else None
            candidates.append(Candidate(plan._reshaped(shape), held, fits))
    return Sweep(
        _ranked(candidates), MappingProxyType(rejected), hardware, names, devices, warnings
    )


def with_runs(
    found: Sweep,
    step: Step,
    compiler: str | None,
    progress: Callable[[list[Candidate]], Iterable[Candidate]],
) -> Sweep:
    """`progress` may end early; so may an interrupt. What has been compiled by then is kept."""
    candidates = {candidate._shape: candidate for candidate in found.candidates}
    rejected, errors = dict(found.rejected), []
    todo = [candidate for candidate in found.candidates if candidate.fits is not False]
    try:
        for candidate in progress(todo):
            try:
                run = compile_step(step, candidate.plan, found.hardware, compiler)
                candidates[candidate._shape] = replace(candidate, fits=run.fits, run=run)
            except Exception as error:  # A step may suit one shape and not another.
                errors.append(error)
                reason = str(error).strip().partition("\n")[0][:300]
                rejected[candidate._shape] = f"The step fails. {type(error).__name__}: {reason}"
                del candidates[candidate._shape]
    except KeyboardInterrupt:
        pass
    if errors and len(errors) == len(todo):
        raise errors[0]
    ranked = _ranked(candidates.values())
    return replace(found, candidates=ranked, rejected=MappingProxyType(rejected))


def _all_timed(candidates: Iterable[Candidate]) -> bool:
    return all(c.run.seconds is not None for c in candidates if c.run)


def _ranked(candidates: Collection[Candidate]) -> tuple[Candidate, ...]:
    is_timed = _all_timed(candidates)

    def rank(candidate: Candidate) -> tuple[bool, bool, float, int]:
        run, is_over = candidate.run, candidate.fits is False
        traffic = (
            0 if is_over or not run else (run.seconds or 0) if is_timed else run._traffic_bytes
        )
        return is_over, run is None, traffic, candidate._total_bytes

    return tuple(sorted(candidates, key=rank))
