"""Notebook 08: exercises that check themselves. Only the names in `__all__` are public."""

from collections.abc import Callable

from jaxviz.hardware import machine
from jaxviz.workshop.exercises import (
    launch,
    layouts,
    shard_maps,
    sizes,
    spec_tree,
    state_budget,
    step_budget,
    stray,
)
from jaxviz.workshop.exercises.exercise import Exercise, Verdict

__all__ = ["Exercise", "Verdict", "load"]

_COURSE: dict[str, Callable[[], Exercise]] = {
    "rows": layouts.rows,
    "two-axes": layouts.two_axes,
    "own-mesh": layouts.own_mesh,
    "array-bytes": sizes.array_bytes,
    "state-bytes": sizes.state_bytes,
    "stray-leaf": stray.stray_leaf,
    "spec-tree": spec_tree.spec_tree,
    "sbatch": launch.sbatch_script,
    "gpt-2": state_budget.gpt_2,
    "masked-mean": shard_maps.masked_mean,
    "all-gather": shard_maps.all_gather,
    "llama-70b": step_budget.llama_70b,
}


def load(name: str) -> Exercise:
    """One of the notebook's exercises, built anew so that no earlier cell can have changed it."""
    if name not in _COURSE:
        raise ValueError(f"There is no exercise {name!r}. Choose from {', '.join(_COURSE)}.")
    # An earlier cell may have set a mesh of its own.
    with machine.under_mesh(None):
        return _COURSE[name]()
