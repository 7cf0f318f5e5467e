"""What an explorer knows: a tree, the plans tried on it, and what is selected."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxviz.hardware import machine
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.trees import LONE_LEAF
from jaxviz.planning.plan import Plan, require_plan
from jaxviz.widgets import edits
from jaxviz.widgets.forecast import Forecast

NOW, PLAN, MOVES = "Now", "Plan", "Moves"


class Session:
    def __init__(self, tree: Any, plan: Plan | None, forecast: Forecast) -> None:
        self.forecast = forecast
        self._undone: list[Plan] = []
        self._history: list[Plan] = []
        self.view = PLAN
        self.example = ""
        self.open(tree, plan)

    def open(self, tree: Any, plan: Plan | None = None) -> None:
        """Take another tree. Earlier plans stay within reach of undo."""
        if isinstance(tree, Plan):
            raise TypeError("The tree comes first and the plan second: jv.explore(tree, plan).")
        tree = _zeros(tree) if _is_shape(tree) else tree
        source = inspect(tree)
        if not any(leaf.info.placeable for leaf in source):
            cause = f" {source.leaves[0]}" if source.leaves else ""
            raise ValueError(f"There is no array in this tree to explore.{cause}")
        first_plan = plan or edits.starting_plan(source, lambda: len(machine.attached().devices()))
        self.tree, self.source, self.now = tree, source, source
        self.forecast.forget()
        self.result: Any = None
        self._preview: Callable[[Plan], Placement] = lru_cache(1)(lambda p: p.preview(source))
        self.selected = max(source, key=lambda leaf: (leaf.info.placeable, leaf.nbytes)).path
        self.is_playground = source.paths == (LONE_LEAF,)
        self.edit(first_plan)
        if plan is None and len(source.devices) > self.is_playground:
            self.view = NOW

    @property
    def plan(self) -> Plan:
        return self._history[-1]

    @property
    def preview(self) -> Placement:
        return self._preview(self.plan)

    @property
    def shown(self) -> Placement:
        return self.now if self.view == NOW else self.preview

    @property
    def leaf(self) -> Leaf:
        return self.shown[self.selected]

    @property
    def can_undo(self) -> bool:
        return len(self._history) > 1

    @property
    def can_redo(self) -> bool:
        return bool(self._undone)

    def edit(self, plan: Plan) -> None:
        require_plan(plan)
        if self._history and plan == self.plan:
            self._history[-1] = plan
        else:
            self._history.append(plan)
            self._undone.clear()
        self._show_plan()

    def undo(self) -> None:
        if self.can_undo:
            self._undone.append(self._history.pop())
            self._show_plan()

    def redo(self) -> None:
        if self.can_redo:
            self._history.append(self._undone.pop())
            self._show_plan()

    def place(self) -> None:
        self.result = self.plan.place(self.tree)
        self.now, self.view = inspect(self.result), NOW

    def _show_plan(self) -> None:
        if self.view != MOVES:
            self.view = PLAN


def _is_shape(tree: Any) -> bool:
    return isinstance(tree, tuple | list) and all(isinstance(n, int | np.integer) for n in tree)


def _zeros(shape: Sequence[int]) -> np.ndarray:
    """An array that takes no memory until it is placed."""
    try:
        return np.broadcast_to(np.float32(0), shape)
    except ValueError as error:
        raise ValueError(f"No array has the shape {tuple(shape)}: {error}.") from error
