"""Running a user's function on copies of its arguments: as placed, and on one device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.comparison import epsilon
from jaxviz.hardware import machine
from jaxviz.placement import trees


class Arguments:
    """The arrays among a call's arguments. All else is passed through untraced."""

    def __init__(self, args: Sequence[Any]) -> None:
        items, self._rebuild = trees.flatten(tuple(args))
        self._values = [item.value for item in items]
        self._slots = [
            i for i, x in enumerate(self._values) if isinstance(x, jax.Array | np.ndarray)
        ]
        self.arrays = [self._values[slot] for slot in self._slots]

    def bind(self, fn: Callable[..., Any]) -> Callable[[list[Any]], Any]:
        def call(arrays: list[Any]) -> Any:
            given = dict(zip(self._slots, arrays, strict=True))
            return fn(*self._rebuild([given.get(i, x) for i, x in enumerate(self._values)]))

        return call


def named_mesh(tree: Any) -> Mesh | None:
    """The first concrete mesh among a tree's arrays or shardings."""
    meshes = (getattr(getattr(x, "sharding", x), "mesh", None) for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.axis_names), None)


def as_placed(
    fn: Callable[..., Any], arguments: Arguments, mesh: Mesh | None, out_specs: Any
) -> Any:
    with machine.under_mesh(None):
        copies = [_copy(array) for array in arguments.arrays]
    call = arguments.bind(fn)
    if out_specs is not None:
        if mesh is None:
            raise ValueError(
                "out_specs needs a mesh. Shard an argument, call under jax.set_mesh(mesh), "
                "or give NamedShardings."
            )
        shardings = jax.tree.map(
            lambda spec: NamedSharding(mesh, spec) if isinstance(spec, PartitionSpec) else spec,
            out_specs,
        )
        call = jax.jit(call, out_shardings=shardings)
    with machine.under_mesh(mesh):
        return jax.block_until_ready(call(copies))


def _copy(array: Any) -> Any:
    """A copy in the same place, which the function may donate."""
    if isinstance(array, jax.Array) and array.committed:
        return jax.device_put(array, array.sharding, may_alias=False)
    return array.copy()


class OneDevice:
    """Runs a function under a mesh of one device with the same axis names.

    Bare specs keep their meaning there, while JAX refuses any use of a larger mesh. So a run
    that succeeds cannot have been the sharded run over again.
    """

    def __init__(
        self, fn: Callable[..., Any], arguments: Arguments, mesh: Mesh | None, *, jit: bool
    ) -> None:
        # A jitted function's own shardings name the large mesh; the function inside may not.
        is_jitted = isinstance(fn, jax.stages.Wrapped)
        call = arguments.bind(getattr(fn, "__wrapped__", fn) if is_jitted else fn)
        self._compiled, self._arrays = jax.jit(call), arguments.arrays
        # Compiled code skips some roundings, so both runs must be eager or both compiled.
        self._call = self._compiled if jit or is_jitted else call
        device = mesh.local_devices[0] if mesh else jax.local_devices()[0]
        names, types = (mesh.axis_names, mesh.axis_types) if mesh else (("one",), None)
        self._mesh = Mesh(np.full((1,) * len(names), device), names, axis_types=types)

    def run(self, jitter: np.random.Generator | None = None) -> Any:
        """With `jitter`, every floating input first moves by about one rounding step."""
        with machine.under_mesh(None):
            arrays = [self._moved(array, jitter) for array in self._arrays]
        with machine.under_mesh(self._mesh):
            # Lowering sees every mesh that the function names, unless it needs real values.
            with contextlib.suppress(TypeError, jax.errors.JAXIndexError):
                self._compiled.lower(arrays)
            result = self._call(arrays)
        for item in trees.flatten(result)[0]:
            if isinstance(item.value, jax.Array) and len(item.value.devices()) > 1:
                raise ValueError(f"its result {item.path} is on several devices")
        return result

    def _moved(self, array: Any, jitter: np.random.Generator | None) -> Any:
        spec = getattr(getattr(array, "sharding", None), "spec", ())
        sharding = NamedSharding(self._mesh, PartitionSpec(*trees.plain_entries(spec)))
        if jitter and (step := epsilon(array.dtype)):
            factors = 1 + step * jitter.choice([-1, 1], array.shape)
            array = (np.asarray(array) * factors).astype(array.dtype)
        return _copy(jax.device_put(array, sharding))
