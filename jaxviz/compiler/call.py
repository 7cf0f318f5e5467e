"""A step as a function from a list of arrays to a list of arrays, which `jax.jit` always takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxviz.placement import trees
from jaxviz.placement.reader import dtype_named
from jaxviz.placement.records import Placement

_VALUES = (jax.Array, np.ndarray, np.generic, int, float, complex)


class Call:
    """Arrays go by their number in these lists. Tracing fills in `result` and `successors`.

    Attributes:
        paths: The path of each array that goes in.
        donated: The numbers of the donated ones. A ref is always updated in place.
        result: The structure of the step's result. Its arrays come out first, and then those
            that the step changed in place without returning them.
        successors: For each array that has a next value, the number of that value.
        in_place: The arrays whose next value comes from a change in place.
    """

    __name__ = "step"

    def __init__(
        self,
        run: Callable[[Mapping[str, Any]], Any],
        items: Sequence[trees.Item],
        rebuild: Callable[[Sequence[Any]], Any],
        placement: Placement,
        donated: Sequence[str],
    ) -> None:
        self._run, self._items, self._rebuild, self._donated_names = run, items, rebuild, donated
        self._leaves = {i: leaf for i, leaf in enumerate(placement) if leaf.info.placeable}
        self.paths = [leaf.path for leaf in self._leaves.values()]
        starts = tuple(f"{name}/" for name in donated)
        self.donated = {
            number
            for number, (slot, leaf) in enumerate(self._leaves.items())
            if f"{leaf.path}/".startswith(starts) or isinstance(items[slot].value, jax.Ref)
        }
        self.result: Any = None
        self.successors: dict[int, int] = {}
        self.in_place: set[int] = set()

    def structs(self, shardings: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        structs = []
        for (slot, leaf), sharding in zip(self._leaves.items(), shardings, strict=True):
            value = self._items[slot].value
            dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
            dtype = dtype_named(dtype) if isinstance(dtype, str) else dtype
            structs.append(
                jax.ShapeDtypeStruct(
                    leaf.shape,
                    jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True),
                    sharding=sharding,
                    weak_type=getattr(value, "weak_type", not hasattr(value, "dtype")),
                )
            )
        return structs

    def __call__(self, *arrays: jax.Array) -> list[Any]:
        values = [item.value for item in self._items]
        for slot, array in zip(self._leaves, arrays, strict=True):
            values[slot] = jax.new_ref(array) if isinstance(values[slot], jax.Ref) else array
        arguments = self._rebuild(values)
        # A donated argument has the first claim to a result that several could be replaced by.
        names = sorted(arguments, key=lambda name: name not in self._donated_names)
        before = [outline(arguments[name]) for name in names]
        result = self._run(arguments)
        trees.shallow_flatten(result)
        kept = jax.tree.map(lambda x: x if isinstance(x, _VALUES) else None, result)
        outputs, self.result = jax.tree.flatten(kept)
        positions = {id(output): n for n, output in reversed(list(enumerate(outputs)))}
        next_values = following(before, result)
        after = {item.path: item.value for item in trees.flatten(arguments)[0]}
        self.successors, self.in_place = {}, set()
        for number, (path, array) in enumerate(zip(self.paths, arrays, strict=True)):
            final = after.get(path, array)
            final = final[...] if isinstance(final, jax.Ref) else final
            if final is array or not isinstance(final, _VALUES):
                final = next_values.get(id(array), array)
            else:
                # nnx updates its arguments in place. Return those updates too, or XLA removes
                # the backward pass as unused.
                self.in_place.add(number)
                if positions.setdefault(id(final), len(outputs)) == len(outputs):
                    outputs.append(final)
            if id(final) in positions:
                self.successors[number] = positions[id(final)]
        return outputs


def outline(tree: Any) -> tuple[list[Any], Any]:
    """A tree's leaves, and its structure and shapes."""
    leaves, structure = trees.shallow_flatten(tree)
    if any(isinstance(leaf, trees.graph_types()) for leaf in leaves):
        leaves = [item.value for item in trees.flatten(tree)[0]]
    return leaves, (structure, [getattr(leaf, "shape", None) for leaf in leaves])


def following(arguments: list[tuple[list[Any], Any]], result: Any) -> dict[int, Any]:
    """The next value of each array, by the array's id.

    It comes from the first part of the result that has the structure and shapes of the argument.
    """
    found: dict[int, Any] = {}

    def claim(part: Any) -> bool:
        leaves, form = outline(part)
        for index, (old, old_form) in enumerate(arguments):
            if form == old_form:
                found.update(zip(map(id, old), leaves, strict=True))
                del arguments[index]
                return True
        return not arguments or isinstance(part, trees.graph_types())

    jax.tree.leaves(result, is_leaf=claim)
    return found
