"""Reading arrays' values, for the checks that need more than metadata."""

from typing import Any

import jax
import numpy as np
from jax.dtypes import issubdtype, prng_key

from jaxviz.hardware import machine
from jaxviz.placement import trees
from jaxviz.placement.reader import read_items
from jaxviz.placement.records import Leaf


def require_values(tree: Any, caller: str) -> None:
    """Raise ValueError unless every array of the tree has values to read."""
    items, _ = trees.flatten(tree)
    for item, leaf in zip(items, read_items(items), strict=True):
        if leaf.info.abstract or isinstance(item.value, Leaf):
            raise ValueError(f"{caller} reads values, and this is abstract. Pass real arrays.")
        if leaf.status == "deleted":
            raise ValueError(f"{leaf.path} was donated or deleted. Give {caller} a live array.")


def on_host(value: Any) -> np.ndarray:
    """The value as NumPy has it; a PRNG key as its data."""
    is_key = isinstance(value, jax.Array) and issubdtype(value.dtype, prng_key)
    with machine.under_mesh(None):  # A single shard does not lie on the caller's mesh.
        return np.asarray(jax.random.key_data(value) if is_key else value)
