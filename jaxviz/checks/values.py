"""Reading arrays' values, for the checks that need more than metadata."""

from typing import Any

import jax
import numpy as np

from jaxviz.hardware import machine
from jaxviz.placement import trees
from jaxviz.placement.reader import read_items
from jaxviz.placement.records import Leaf, Placement


def require_values(tree: Any, caller: str) -> None:
    records = isinstance(tree, Placement | Leaf)
    for leaf in () if records else read_items(trees.flatten(tree)[0]):
        if leaf.status == "deleted":
            raise ValueError(f"{leaf.path} was donated or deleted. Give {caller} a live array.")
        records = records or leaf.info.abstract or leaf.dtype in ("Placement", "Leaf")
    if records:
        raise ValueError(f"{caller} reads values, and this is abstract. Pass real arrays.")


def on_host(value: Any) -> np.ndarray:
    """The value as NumPy has it; a PRNG key as its data."""
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    with machine.under_mesh(None):  # One shard is not on the mesh that the caller may have set.
        return np.asarray(jax.random.key_data(value) if is_key else value)
