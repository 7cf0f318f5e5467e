"""Calling and tracing a user's function, always on copies of its arguments."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz._jax_internals import flax_state, jaxprs
from jaxviz.checks.function.comparison import Values
from jaxviz.checks.replicas import on_host
from jaxviz.hardware import machine
from jaxviz.placement import trees

Function = Callable[..., Any]
_NUMBERS = jax.Array | np.ndarray | np.generic | int | float | complex


def _holds_numbers(value: Any) -> bool:
    is_text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSU"
    return isinstance(value, _NUMBERS) and not is_text


def _read(value: Any) -> Any:
    """What a ref holds. Any other value is itself."""
    return value[...] if isinstance(value, jax.Ref) else value


def _numbers(name: str, tree: Any) -> dict[str, Any]:
    """The arrays and scalars of a tree, by their paths under `name`."""
    items, _ = trees.flatten({name: tree})
    values = {item.path: _read(item.value) for item in items}
    return {path: value for path, value in values.items() if _holds_numbers(value)}


def to_host(values: dict[str, Any]) -> Values:
    """The same values, as NumPy has them."""
    return {path: on_host(value) for path, value in values.items()}


def meshes(tree: Any) -> list[Mesh]:
    """The distinct concrete meshes among a tree's arrays or shardings."""
    found = (getattr(getattr(x, "sharding", x), "mesh", None) for x in jax.tree.leaves(tree))
    return list(dict.fromkeys(m for m in found if isinstance(m, Mesh) and m.axis_names))


def copy(array: Any) -> Any:
    """A copy in the same place, which a function may donate."""
    if isinstance(array, jax.Array) and array.committed:
        return jax.device_put(array, array.sharding, may_alias=False)
    return array.copy()


class Arguments:
    """The arrays among a call's arguments. All else is passed through untraced."""

    def __init__(self, args: Sequence[Any]) -> None:
        items, self._rebuild = trees.flatten(tuple(args))
        self._leaves = [item.value for item in items]
        self.arrays: dict[int, Any] = {}
        with machine.under_mesh(None):
            self.initial = to_host(_numbers("args", tuple(args)))
            for slot, value in enumerate(map(_read, self._leaves)):
                if isinstance(value, jax.Array | np.ndarray) and _holds_numbers(value):
                    self.arrays[slot] = value

    def pass_to(self, fn: Function, arrays: dict[int, Any]) -> tuple[Any, dict[str, Any]]:
        """Call `fn` with other `arrays`. Returns its result, and what it updated in place."""
        if isinstance(fn, _ClosingOverRefs):
            return fn.on_copies(partial(self.pass_to, fn.fn), arrays)
        leaves = list(self._leaves)
        for slot, array in arrays.items():
            leaves[slot] = jax.new_ref(array) if isinstance(leaves[slot], jax.Ref) else array
        with flax_state.objects_kept(), flax_state.variables_kept():
            args = self._rebuild(leaves)
            before = _numbers("args", args)
            result = fn(*args)
        trees.shallow_flatten(result)
        after = _numbers("args", args)
        return result, {path: x for path, x in after.items() if x is not before.get(path)}


class _ClosingOverRefs:
    """A function that reaches refs which are not among its arguments, and may update them.

    Other threads may update them too, so every call gets copies of what they held at first.
    """

    def __init__(self, fn: Function, refs: Sequence[Any]) -> None:
        self.fn, self._refs = fn, refs  # Holding the refs keeps their ids from being used again.
        with machine.under_mesh(None):
            self._initial = {id(ref): _uncommitted(ref[...]) for ref in refs}

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def on_copies(self, run: Function, arrays: dict[int, Any]) -> Any:
        """`run(arrays)`, through its jaxpr, where the refs are constants that can be swapped."""
        leaves: list[Any] = []
        structures: list[Any] = []

        def flat(arrays: dict[int, Any]) -> list[Any]:
            found, structure = jax.tree.flatten(run(arrays))
            leaves[:] = map(_read, found)
            structures.append(structure)
            return [x for x in leaves if isinstance(x, jax.core.Tracer)]

        traced = jax.make_jaxpr(flat)(arrays)
        values = iter(jaxprs.run_with_refs(traced, jax.tree.leaves(arrays), self._copy))
        return structures[0].unflatten(
            next(values) if isinstance(x, jax.core.Tracer) else x for x in leaves
        )

    def _copy(self, ref: Any) -> Any:
        value = self._initial[id(ref)] if id(ref) in self._initial else ref[...]
        return jax.new_ref(jnp.array(value))


def _uncommitted(array: Any) -> Any:
    """Reading a ref ties the value to its device. One that is not sharded must suit any mesh."""
    if len(array.sharding.device_set) > 1:
        return array
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = jnp.asarray(np.array(jax.random.key_data(array)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return np.array(array)


def by_path(result: Any, updates: dict[str, Any]) -> dict[str, Any]:
    """All that a call returned and updated."""
    return _numbers("result", result) | updates


@dataclass(frozen=True)
class Trace:
    """A function as a jaxpr. Results that are known without running it are `constants`."""

    jaxpr: Any
    paths: list[str]
    constants: dict[str, Any]


@dataclass(frozen=True)
class Call:
    """A function, its arguments, and the mesh that it runs under.

    `trace` is None if the function needs real values, as NumPy code does.
    """

    fn: Function
    arguments: Arguments
    mesh: Mesh | None
    trace: Trace | None = None

    @property
    def device(self) -> Any:
        """The device for the second run."""
        found = [self.mesh] if self.mesh else meshes(self.arguments.arrays)
        return found[0].local_devices[0] if found else jax.local_devices()[0]


def trace(call: Call) -> Trace:
    """Trace a function under the mesh that it really runs on: a `shard_map` keeps its first."""
    paths: list[str] = []
    constants: dict[str, Any] = {}

    def flat(arrays: dict[int, Any]) -> list[Any]:
        values = by_path(*call.arguments.pass_to(call.fn, arrays))
        for path, value in values.items():
            if isinstance(value, jax.core.Tracer):
                paths.append(path)
            else:
                constants[path] = value
        return [values[path] for path in paths]

    with machine.under_mesh(call.mesh):
        return Trace(jax.make_jaxpr(flat)(call.arguments.arrays), paths, constants)


def trace_whole(call: Call) -> Trace:
    """Trace a function as if each of its `shard_map`s had a single shard."""
    with jaxprs.single_shards():
        return trace(call)


def with_trace(call: Call) -> Call:
    """The call with its trace, or without one if it updates state outside its arguments."""
    flax_errors = sys.modules.get("flax.errors")
    try:
        traced = trace(call)
    except Exception as error:
        if flax_errors and isinstance(error, flax_errors.TraceContextError):
            return call
        raise
    if refs := jaxprs.outside_refs(traced.jaxpr):
        return replace(call, fn=_ClosingOverRefs(call.fn, refs))
    return replace(call, trace=traced)


def prepare(fn: Function, arguments: Arguments, out_specs: Any) -> Call:
    """`fn` with the first mesh under which it can be traced, or without a trace."""
    candidates = _meshes_to_try(arguments, out_specs)
    for mesh in candidates:
        with suppress(Exception):  # If the fault is in fn, running it as placed raises it again.
            return with_trace(Call(fn, arguments, mesh))
    return Call(fn, arguments, candidates[0])


def _meshes_to_try(arguments: Arguments, out_specs: Any) -> list[Mesh | None]:
    """Bare specs need the arguments' mesh, while a function that names another needs none."""
    if not (ambient := jax.sharding.get_mesh()).empty:
        return [ambient]
    found = meshes([out_specs, arguments.arrays])
    if len(found) > 1 and out_specs is None:
        return [None, *found]
    return [*found[:1], None]


def as_placed(call: Call, out_specs: Any) -> dict[str, Any]:
    """What a function returns and updates when it runs as in the real job."""

    def run(arrays: dict[int, Any]) -> Any:
        return call.arguments.pass_to(call.fn, arrays)

    if out_specs is not None:
        run = jax.jit(run, out_shardings=(_shardings(out_specs, call.mesh), None))
    with machine.under_mesh(None):
        copies = jax.tree.map(copy, call.arguments.arrays)
    with machine.under_mesh(call.mesh):
        return jax.block_until_ready(by_path(*run(copies)))


def _shardings(out_specs: Any, mesh: Mesh | None) -> Any:
    def sharding(spec: Any) -> Any:
        if not isinstance(spec, PartitionSpec):
            return spec
        if mesh is None:
            raise ValueError(
                "out_specs needs a mesh. Shard an argument, call under jax.set_mesh(mesh), "
                "or give NamedShardings."
            )
        return NamedSharding(mesh, spec)

    return jax.tree.map(sharding, out_specs)
