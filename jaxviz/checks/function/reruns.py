"""A function on one device: once as it is, and then as often as needed with rounding noise."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.function import calls
from jaxviz.checks.function.calls import Call, Trace, Values
from jaxviz.checks.function.replay import Changes, Replay, shard_maps
from jaxviz.checks.function.rounding import Noise, epsilon, noise_of
from jaxviz.hardware import machine
from jaxviz.placement import trees


class Replayed:
    """Runs a function's jaxpr, so the function itself never meets another mesh.

    `values` has the results without noise.
    """

    def __init__(self, call: Call, trace: Trace, changes: Changes) -> None:
        place, devices = call.device, []
        if changes.keeps_shards and (maps := shard_maps(trace.jaxpr)):
            devices = jax.local_devices(backend=place.platform)[: maps[0].params["mesh"].size]
            place = NamedSharding(Mesh(devices, ("all",)), PartitionSpec())

        def replay(consts: list[Any], arrays: list[Any], noise: Noise) -> list[Any]:
            return Replay(devices, noise, changes).run(trace.jaxpr, *arrays, consts=consts)

        self._trace, self._compiled = trace, jax.jit(replay)
        with machine.under_mesh(None):
            inputs = (trace.jaxpr.consts, list(call.arguments.arrays.values()))
            # Through the host, or each array would keep its mesh in its type.
            self._inputs = jax.device_put(jax.device_get(inputs), place)
        self.values = self.noisy(0)

    def noisy(self, run: int) -> Values:
        """The results with other rounding. Runs count from 1."""
        with machine.under_mesh(None):
            results = self._compiled(*self._inputs, noise_of(run))
        by_path = dict(zip(self._trace.paths, results, strict=True))
        return calls.to_host(by_path | self._trace.constants)


class Called:
    """Calls a function that cannot be traced, under a mesh of one device with the same axis names.

    Bare specs keep their meaning there, while JAX refuses any use of a larger mesh. So a run
    that succeeds cannot have been the sharded run over again.
    """

    def __init__(self, call: Call) -> None:
        self.fn, self._arguments, mesh = call.fn, call.arguments, call.mesh
        names, types = (mesh.axis_names, mesh.axis_types) if mesh else (("one",), None)
        self._mesh = Mesh(np.full((1,) * len(names), call.device), names, axis_types=types)
        self.values = self.noisy(0)

    def noisy(self, run: int) -> Values:
        """Only the inputs can be reached here, so each moves by about one rounding step."""
        generator = np.random.default_rng(run) if run else None
        with machine.under_mesh(None):
            arrays = jax.tree.map(lambda x: self._moved(x, generator), self._arguments.arrays)
        with machine.under_mesh(self._mesh):
            values = calls.by_path(*self._arguments.pass_to(self.fn, arrays))
        for path, value in values.items():
            if isinstance(value, jax.Array) and len(value.devices()) > 1:
                raise ValueError(f"{path} is on several devices")
        return calls.to_host(values)

    def _moved(self, array: Any, generator: np.random.Generator | None) -> Any:
        is_on_mesh = [mesh.axis_names for mesh in calls.meshes(array)] == [self._mesh.axis_names]
        spec = trees.plain_entries(array.sharding.spec) if is_on_mesh else ()
        if generator and (step := epsilon(array.dtype)):
            factors = 1 + step * generator.choice([-1, 1], array.shape)
            array = (np.asarray(array) * factors).astype(array.dtype)
        return calls.copy(jax.device_put(array, NamedSharding(self._mesh, PartitionSpec(*spec))))


Rerun = Replayed | Called
