"""Notebook 08: exercises that check themselves. Only the names in `__all__` are public."""

from jax.sharding import PartitionSpec as P

from jaxviz.hardware import machine
from jaxviz.workshop.exercises import (
    budgets,
    inside,
    launch,
    layouts,
    shard_maps,
    sizes,
    spec_tree,
    stray,
)
from jaxviz.workshop.exercises.exercise import Exercise, Verdict

__all__ = ["Exercise", "Verdict", "load"]

_COURSE = {
    "rows": lambda: layouts.on_the_usual_mesh(P("data", None)),
    "two-axes": lambda: layouts.on_the_usual_mesh(P(None, ("model", "data"))),
    "own-mesh": layouts.own_mesh,
    "array-bytes": sizes.array_bytes,
    "state-bytes": sizes.state_bytes,
    "stray-leaf": stray.stray_leaf,
    "spec-tree": spec_tree.spec_tree,
    "sbatch": launch.sbatch_script,
    "gpt-2": budgets.gpt_2,
    "masked-mean": shard_maps.masked_mean,
    "all-gather": shard_maps.all_gather,
    "llama-70b": budgets.llama_70b,
    "recompute": inside.recompute,
    "surprise-gather": inside.surprise_gather,
}


def load(name: str) -> Exercise:
    """Build one of notebook 08's exercises anew, so that no earlier cell can have changed it.

    Args:
        name: The exercise's name, such as "rows". An unknown name lists them all.

    Returns:
        The `Exercise`.

    Example:
        >>> from jaxviz.workshop.exercises import load
        >>> load("rows").check(P("data")).passed
        True
    """
    if name not in _COURSE:
        raise ValueError(f"There is no exercise {name!r}. Choose from {', '.join(_COURSE)}.")
    # An earlier cell may have set a mesh of its own.
    with machine.under_mesh(None):
        return _COURSE[name]()
