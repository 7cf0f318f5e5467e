"""Calling and tracing a user's function, always on copies of its arguments."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.values import on_host
from jaxviz.hardware import machine
from jaxviz.placement import trees

Function = Callable[..., Any]
Values = dict[str, np.ndarray]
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


def is_update(path: str) -> bool:
    """Whether a path names an argument that was updated in place, and not a result."""
    return path.startswith("args")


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
        leaves = list(self._leaves)
        for slot, array in arrays.items():
            leaves[slot] = jax.new_ref(array) if isinstance(leaves[slot], jax.Ref) else array
        args = self._rebuild(leaves)
        before = _numbers("args", args)
        result = fn(*args)
        trees.shallow_flatten(result)
        after = _numbers("args", args)
        return result, {path: x for path, x in after.items() if x is not before.get(path)}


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

    with machine.under_mesh(call.mesh), _nnx_objects_kept():
        return Trace(jax.make_jaxpr(flat)(call.arguments.arrays), paths, constants)


@contextlib.contextmanager
def _nnx_objects_kept() -> Iterator[None]:
    """Under a trace, nnx.jit empties an object from outside and then raises. This refills it.

    A function can reach such an object in any way, so the garbage collector finds them all.
    """
    saved = []
    for kind in trees.graph_types():
        saved += [(x, dict(vars(x))) for x in gc.get_objects() if kind in type(x).__mro__]
    try:
        yield
    except Exception:
        for node, attributes in saved:
            if attributes.keys() - vars(node).keys():
                vars(node).update(attributes)
        raise


def prepare(fn: Function, arguments: Arguments, out_specs: Any) -> Call:
    """`fn` with the first mesh under which it can be traced, or without a trace."""
    candidates = _meshes_to_try(arguments, out_specs)
    flax_errors = sys.modules.get("flax.errors")
    for mesh in candidates:
        try:
            traced = trace(Call(fn, arguments, mesh))
        except Exception as error:  # If the fault is in fn, running it as placed raises it again.
            if flax_errors and isinstance(error, flax_errors.TraceContextError):
                variable = sys.modules["flax.nnx"].Variable
                reachable = [x for x in gc.get_objects() if variable in type(x).__mro__]
                return Call(_leaving_unchanged(fn, reachable), arguments, mesh)
            continue
        if refs := [const for const in traced.jaxpr.consts if isinstance(const, jax.Ref)]:
            return Call(_leaving_unchanged(fn, refs), arguments, mesh)
        return Call(fn, arguments, mesh, traced)
    return Call(fn, arguments, candidates[0])


def _leaving_unchanged(fn: Function, holders: list[Any]) -> Function:
    """`fn` reaches refs or nnx variables that are not among its arguments, and may update them."""
    with machine.under_mesh(None):
        values = [x[...] if isinstance(x, jax.Ref) else x.get_raw_value() for x in holders]

    def restoring(*args: Any) -> Any:
        try:
            return fn(*args)
        finally:
            for holder, value in zip(holders, values, strict=True):
                if isinstance(holder, jax.Ref):
                    with machine.under_mesh(None):
                        holder[...] = value
                elif holder.get_raw_value() is not value:
                    holder.set_raw_value(value)

    return restoring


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
