"""A tree that the explorer shows, with what is known about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from jaxviz.checks.report import Report
from jaxviz.checks.tree import check
from jaxviz.compiler.step import PerMesh, Step
from jaxviz.models.config import CONFIGS
from jaxviz.models.step import TrainingStep
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement
from jaxviz.placement.trees import LONE_LEAF
from jaxviz.planning.plan import Plan

NO_STEP = "A dry run needs your step: jv.explore(jv.Step(step, state, batch))."


@dataclass(frozen=True, eq=False)
class Subject:
    """Equal only to itself, so that what is computed from it can be cached cheaply."""

    tree: Any = field(repr=False)
    placement: Placement
    model: str = ""  # The name of an example, or of a training step's model.
    step: Step | None = None
    built_on: DeviceMesh | None = None
    roles: Mapping[str, str] = field(default_factory=dict)  # The user's corrections, by glob.

    @classmethod
    def of(cls, tree: Any, model: str = "") -> "Subject":
        """A size or a shape stands for one array."""
        if isinstance(tree, Plan):
            raise TypeError("The tree comes first and the plan second: jv.explore(tree, plan).")
        shape = (tree,) if isinstance(tree, Integral) else tree
        if isinstance(shape, tuple | list) and all(isinstance(n, Integral) for n in shape):
            try:  # This array takes no memory until it is placed.
                tree = np.broadcast_to(np.float32(0), shape)
            except ValueError as error:
                raise ValueError(f"No array has the shape {tuple(shape)}: {error}.") from error
        return cls(tree, inspect(tree), model)

    @classmethod
    def of_step(cls, step: Step, mesh: DeviceMesh | None) -> "Subject":
        built, model = step.on(mesh), step.model if isinstance(step, TrainingStep) else ""
        return cls(built.arguments, built.placement, model, step, built_on=mesh)

    @property
    def training(self) -> TrainingStep | None:
        return self.step if isinstance(self.step, TrainingStep) else None

    @property
    def can_compile(self) -> bool:
        """A language model among the examples gets its training step when one is needed."""
        return self.step is not None or self.model in CONFIGS

    def on(self, mesh: DeviceMesh) -> "Subject":
        """A step that is built from its mesh may have other arguments on another."""
        if not isinstance(self.step, PerMesh) or mesh == self.built_on:
            return self
        return Subject.of_step(self.step, mesh).with_roles(self.roles)

    def with_roles(self, roles: Mapping[str, str]) -> "Subject":
        corrected = self.placement.with_roles(roles)
        return replace(self, placement=corrected, roles={**self.roles, **roles})

    @property
    def is_one_array(self) -> bool:
        return self.placement.paths == (LONE_LEAF,)

    @cached_property
    def report(self) -> Report:
        """A preview is judged by its plan's check instead."""
        return Report() if self.placement.planned else check(self.placement)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {path: number for number, path in enumerate(self.placement.paths)}

    def largest_path(self) -> str:
        """Of equals, the one with the shortest path: a parameter, not its moment."""
        arrays = [leaf for leaf in self.placement if leaf.info.placeable]
        if not arrays:
            cause = f" {self.placement.leaves[0]}" if self.placement.leaves else ""
            raise ValueError(f"There is no array in this tree to explore.{cause}")
        return max(arrays, key=lambda leaf: (leaf.nbytes, -len(leaf.path))).path
