"""`Design`: all that a verdict rests on, as one value."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from jaxviz.hardware.accelerators import Hardware
from jaxviz.planning.plan import Plan
from jaxviz.steps.dry_run import as_compiler
from jaxviz.steps.step import AnyStep


@dataclass(frozen=True)
class Design:
    """A plan, with the hardware and the step that it is for. Equal designs have the same dry run.

    Attributes:
        plan: The mesh and the rules.
        hardware: What memory and times are held against, or None.
        step: The step, with its options.
        compiler: "cpu" or "cuda" if one was asked for, as in `jv.dry_run`.
    """

    plan: Plan
    hardware: Hardware | None = None
    step: AnyStep | None = field(default=None, compare=False)
    compiler: str | None = None
    # A built-in step is equal to another with its recipe. A user's is equal only to itself.
    step_key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        key = self.step and (self.step.recipe or self.step)
        vars(self).update(step_key=key, compiler=as_compiler(self.compiler))
