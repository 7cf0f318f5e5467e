"""What a sweep or a search found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from jaxviz.checks.report import Finding
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import Step
from jaxviz.display import Illustrated, Shown, pictures
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.shapes import Shape
from jaxviz.planning.plan import Plan
from jaxviz.search import code


@dataclass(frozen=True, repr=False)
class Candidate(Shown):
    """One plan of a sweep or a search.

    Attributes:
        plan: The mesh and the rules.
        max_bytes: What the arrays take on a device.
        fits: Whether the hardware holds `total_bytes`; None without hardware. Without a `run`,
            that is the arrays alone, so only False is a verdict on the step.
        run: The dry run, if one was made.
        step: The step that was compiled, with `options` applied. A pickle leaves it behind.
        options: The `remat` and `accumulation` that a search chose for a training step.
        remark: What a search chose that neither the mesh nor `options` shows.
        reason: Why it comes first, or why it lost. Empty where no step was compiled.

    Example:
        >>> plan = jv.Plan("data=4, model=2", {"w": P("model")})
        >>> smallest = jv.sweep({"w": np.ones((8, 8), "float32")}, plan).candidates[0]
        >>> smallest.shape, smallest.max_bytes
        ((1, 8), 32)
    """

    plan: Plan
    max_bytes: int
    fits: bool | None
    run: DryRun | None = None
    step: Step | None = field(default=None, compare=False)
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    remark: str = ""
    reason: str = ""

    @property
    def shape(self) -> Shape:
        """The size of each mesh axis."""
        return self.plan.device_mesh.axis_sizes

    @property
    def total_bytes(self) -> int:
        """What the dry run takes on a device, or without one `max_bytes`."""
        return self.run.total_bytes if self.run else self.max_bytes

    @property
    def step_seconds(self) -> float | None:
        """The dry run's estimate of a step's time, if there is one."""
        return self.run.step_seconds if self.run else None

    @property
    def mesh_label(self) -> str:
        """Such as "fsdp 64 × tensor 4". Axes of size 1 are left out."""
        split = [f"{axis} {size}" for axis, size in self.plan.mesh.items() if size > 1]
        return " × ".join(split) or "one device"

    @property
    def choice_label(self) -> str:
        """All that was chosen but the mesh, such as "remat qkv, 2 microbatches"."""
        parts = []
        if self.options:
            parts.append(f"remat {self.options['remat']}")
            if self.options["accumulation"] > 1:
                parts.append(f"{self.options['accumulation']:,} microbatches")
        return ", ".join(filter(None, [*parts, self.remark]))

    @property
    def label(self) -> str:
        """The mesh and all else that was chosen, in a few words."""
        return ", ".join(filter(None, (self.mesh_label, self.choice_label)))

    def to_code(self) -> str:
        """Write the plan, and the options that it was compiled with, as code that needs only JAX.

        Returns:
            Python source that defines `mesh` and `shardings(tree)`, as `Plan.to_code` does.

        Example:
            >>> plan = jv.Plan("data=8", {"w": P("data")})
            >>> "def shardings" in jv.sweep({"w": np.ones(8)}, plan).candidates[0].to_code()
            True
        """
        return code.to_code(self.plan, self.run) if self.run else self.plan.to_code()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "step": None}  # A user's function need not pickle.


@dataclass(frozen=True, repr=False)
class Sweep(Illustrated):
    """Every shape of a plan's mesh, from `jv.sweep`.

    Attributes:
        candidates: The valid shapes. With a step the best is first, and without one the smallest.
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
        """Why each other shape is no candidate."""
        return MappingProxyType(dict(self.rejections))

    @property
    def best(self) -> Candidate | None:
        """The first candidate, if it was compiled and is not too large for the hardware."""
        first = next(iter(self.candidates), None)
        return first if first and first.run and first.fits is not False else None

    def figure(self) -> Any:
        """Draw the candidates in order: their memory and, with a step, their estimated time.

        Returns:
            A plotly figure, or None if there is no candidate.

        Example:
            >>> figure = jv.sweep({"w": np.ones((8, 8))}, jv.Plan("data=4, model=2")).figure()
        """
        return next(iter(pictures(self)), None)


@dataclass(frozen=True, repr=False)
class Search(Sweep):
    """A `Sweep` from `jv.search`. Its candidates were all compiled.

    Attributes:
        considered: How many plans the arithmetic chose among.
        is_complete: False while the search goes on, and after an interrupt.
        enough: If no candidate fits, one that does on more devices, if any was found.
        shortfall: If no candidate fits, how many devices would do, in words.

    Example:
        >>> step = jv.Step(lambda x: x.sum(), jax.ShapeDtypeStruct((64, 8), "float32"))
        >>> jv.search(step, devices=1).considered
        1
    """

    considered: int = 0
    is_complete: bool = True
    enough: Candidate | None = None
    shortfall: str = ""
