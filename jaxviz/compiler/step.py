"""A user's function with its arguments, lowered for a mesh without touching their values."""

import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.hardware import machine
from jaxviz.placement import trees
from jaxviz.placement.reader import read_items
from jaxviz.placement.records import Placement

_VALUES = (jax.Array, np.ndarray, np.generic, int, float, complex)


class Step:
    """A function and its arguments. Each leaf's path starts with its argument's name."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        out_specs: Any = None,
        donate_argnums: int | Iterable[int] = (),
    ) -> None:
        trees.shallow_flatten(out_specs)
        self.fn, self._out_specs = fn, out_specs
        self.arguments = dict(zip(_names(fn, args), args, strict=True))
        numbers = [donate_argnums] if isinstance(donate_argnums, int) else list(donate_argnums)
        if strays := [n for n in numbers if n not in range(len(args))]:
            raise ValueError(
                f"donate_argnums names argument {strays[0]!r}, but there are {len(args)}. "
                "Count them from 0."
            )
        self._donated_names = [list(self.arguments)[number] for number in sorted(numbers)]
        donated = tuple(f"{name}/" for name in self._donated_names)
        self.items, self._rebuild = trees.flatten(self.arguments)
        self.placement = read_items(self.items)
        self.slots = [i for i, leaf in enumerate(self.placement) if leaf.info.placeable]
        paths = (f"{self.items[slot].path}/" for slot in self.slots)
        self._donated = tuple(n for n, path in enumerate(paths) if path.startswith(donated))
        if deleted := [leaf.path for leaf in self.placement if leaf.status == "deleted"]:
            raise ValueError(
                f"{deleted[0]} has been deleted or donated. "
                "Pass the tree that the donating call returned, or its shapes."
            )

    @classmethod
    def taking(cls, fn: Callable[..., Any], tree: Any, **options: Any) -> "Step":
        """`tree` is a tuple of the arguments, a dict of them by name, or the only one."""
        names = _positional(_signature(fn))
        if isinstance(tree, Mapping) and tree and set(tree) == set(names[: len(tree)]):
            tree = tuple(tree[name] for name in names[: len(tree)])
        return cls(fn, tree if type(tree) is tuple else (tree,), **options)

    def placed(self, shardings: Sequence[NamedSharding]) -> Placement:
        """The array arguments, with one sharding for each of `slots`."""
        structs = zip(self.slots, self._structs(shardings), strict=True)
        return read_items([self.items[slot]._replace(value=struct) for slot, struct in structs])

    def _structs(self, shardings: Sequence[NamedSharding]) -> list[jax.ShapeDtypeStruct]:
        structs = []
        for slot, sharding in zip(self.slots, shardings, strict=True):
            value = self.items[slot].value
            dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
            structs.append(
                jax.ShapeDtypeStruct(
                    self.placement.leaves[slot].shape,
                    jax.dtypes.canonicalize_dtype(_dtype(dtype), allow_extended_dtype=True),
                    sharding=sharding,
                    weak_type=getattr(value, "weak_type", not hasattr(value, "dtype")),
                )
            )
        return structs

    def lower(self, mesh: Mesh, shardings: Sequence[NamedSharding], platform: str) -> Any:
        def call(*arrays: jax.Array) -> Any:
            return self._call(arrays)

        # A hit in the compilation cache would leave no module to read, so the name is new.
        call.__name__ = f"dry_run_{uuid.uuid4().hex}"
        results = jax.tree.map(partial(_on_mesh, mesh), self._out_specs)
        jitted = jax.jit(
            call,
            out_shardings=(results, list(shardings)),
            donate_argnums=self._donated,
            keep_unused=True,  # An argument takes its memory whether or not it is read.
        )
        with machine.under_mesh(mesh):
            return jitted.trace(*self._structs(shardings)).lower(lowering_platforms=(platform,))

    def _call(self, arrays: Sequence[jax.Array]) -> tuple[Any, list[jax.Array | None]]:
        """The step's result, and separately the next value of each argument that has one.

        A next value is placed like its argument, or the next call would have to move it. nnx
        updates its arguments in place. Return those updates too, or XLA removes the backward
        pass as unused.
        """
        values = [item.value for item in self.items]
        for slot, array in zip(self.slots, arrays, strict=True):
            values[slot] = jax.new_ref(array) if isinstance(values[slot], jax.Ref) else array
        arguments = self._rebuild(values)
        donated = [_outline(arguments[name]) for name in self._donated_names]
        result = self.fn(*(arguments[name] for name in self.arguments))
        trees.shallow_flatten(result)
        after = {item.path: item.value for item in trees.flatten(arguments)[0]}
        following = _successors(donated, result) if self._out_specs is None else {}
        updates = []
        for slot, array in zip(self.slots, arrays, strict=True):
            final = after.get(self.items[slot].path)
            final = final[...] if isinstance(final, jax.Ref) else final
            updates.append(following.get(id(array), None if final is array else final))
        moved = set(map(id, updates))
        kept = jax.tree.map(
            lambda x: x if isinstance(x, _VALUES) and id(x) not in moved else None, result
        )
        return kept, updates


def _outline(tree: Any) -> tuple[list[Any], Any]:
    """A tree's leaves, and its structure and shapes."""
    leaves, structure = trees.shallow_flatten(tree)
    return leaves, (structure, [getattr(leaf, "shape", None) for leaf in leaves])


def _successors(donated: list[tuple[list[Any], Any]], result: Any) -> dict[int, Any]:
    """The next value of each donated array, by the array's id.

    It comes from the first part of the result that has the structure and shapes of the argument.
    """
    found: dict[int, Any] = {}

    def claim(part: Any) -> bool:
        leaves, form = _outline(part)
        for index, (old, old_form) in enumerate(donated):
            if form == old_form:
                found.update(zip(map(id, old), leaves, strict=True))
                del donated[index]
                return True
        return not donated

    jax.tree.leaves(result, is_leaf=claim)
    return found


def _on_mesh(mesh: Mesh, given: Any) -> NamedSharding:
    if isinstance(given, NamedSharding):
        kind = None if given.memory_kind == "device" else given.memory_kind
        return NamedSharding(mesh, given.spec, memory_kind=kind)
    if not isinstance(given, PartitionSpec):
        raise TypeError(f"out_specs holds {given!r}. Write each spec as P('data'), or P().")
    return NamedSharding(mesh, given)


def _signature(fn: Any) -> inspect.Signature:
    if not callable(fn):
        raise TypeError(
            f"The step must be a function, not a {type(fn).__name__}. "
            "It comes first: jv.dry_run(step, state, batch)."
        )
    return inspect.signature(fn)


def _positional(signature: inspect.Signature) -> list[str]:
    return [name for name, p in signature.parameters.items() if p.kind < p.VAR_POSITIONAL]


def _names(fn: Any, args: Sequence[Any]) -> list[str]:
    signature = _signature(fn)
    try:
        bound = signature.bind(*args).arguments
    except TypeError as error:
        raise TypeError(
            f"The step takes ({', '.join(signature.parameters)}), and these arguments do not fit: "
            f"{error}. Give them all, in order. Fix any others with functools.partial."
        ) from error
    names = _positional(signature)[: len(args)]
    return names + [f"{list(bound)[-1]}/{n}" for n in range(len(args) - len(names))]


def _dtype(name: Any) -> Any:
    """The dtype with this name. NumPy knows every name but those of PRNG keys."""
    if not (isinstance(name, str) and name.startswith("key<")):
        return name
    kind = name[4:-1].replace("fry", "threefry2x32").replace("urbg", "unsafe_rbg")
    return jax.eval_shape(lambda: jax.random.key(0, impl=kind)).dtype
