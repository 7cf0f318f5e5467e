"""The playground's one array, in the shape that the user types."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxviz.placement.reader import dtype_named, inspect
from jaxviz.placement.records import Leaf
from jaxviz.placement.specs import LeafInfo
from jaxviz.placement.trees import flatten
from jaxviz.text import count, shape_text


def zeros(shape: Sequence[int], dtype: Any = np.float32) -> np.ndarray:
    """This array takes no memory until it is placed."""
    try:
        return np.broadcast_to(np.zeros((), dtype), shape)
    except ValueError as error:
        raise ValueError(f"No array has the shape {tuple(shape)}: {error}.") from error


def reshaped(given: Any, shape: tuple[int, ...]) -> tuple[Any, str]:
    """The array that was given in another shape, and a notice if its values do not fill that."""
    [leaf] = inspect(given)
    if shape == leaf.shape:
        return given, ""
    own = given if isinstance(given, Leaf) else flatten(given)[0][0].value
    if leaf.info.abstract or isinstance(own, Leaf):
        info = LeafInfo(shape, leaf.dtype, leaf.info.item_bits, "unplaced", abstract=True)
        return Leaf(leaf.path, info), ""
    if leaf.dtype.startswith("key<"):
        raise ValueError("An array of PRNG keys keeps its shape. Explore a shape instead.")
    blank = zeros(shape, dtype_named(leaf.dtype))
    if _is_from_zeros(own):
        return blank, ""
    if math.prod(shape) == math.prod(leaf.shape):
        # On the host, since JAX refuses many reshapes on Explicit axes. A Ref is read by indexing.
        return np.asarray(own[...] if leaf.shape else own).reshape(shape), ""
    notice = (
        f"Your array has {count(math.prod(leaf.shape), 'value')}, so this shape holds "
        f"{blank.dtype} zeros instead. Type {shape_text(leaf.shape)} to have yours back."
    )
    return blank, notice


def _is_from_zeros(array: Any) -> bool:
    """Whether it is one zero, broadcast: the user gave only a shape."""
    return isinstance(array, np.ndarray) and not any(array.strides) and not array.flat[:1].any()
