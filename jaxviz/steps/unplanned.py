"""Where a step runs when there is no plan: where a real call of it would.

That is on the mesh of a `pmap` in it, or on its own mesh, or on one that its code names, or else on
one device.
"""

import dataclasses
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxviz._jax_internals import jit
from jaxviz._jax_internals.jaxprs import equations
from jaxviz._jax_internals.meshes import pmaps_on
from jaxviz.hardware import machine
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.reader import read_mesh
from jaxviz.placement.specs import LeafInfo
from jaxviz.steps import stand_ins
from jaxviz.steps.arguments import ONE_DEVICE, Arrangement, ArrayPlace, as_they_are
from jaxviz.steps.step import Step


def as_written(step: Step, hardware: Hardware | None) -> Arrangement:
    """Where the arguments go. The step is traced here only if they leave that open."""
    own, named = step.own_mesh, None
    if own is None or all(map(_could_feed_a_pmap, step.arrays.alike)):
        jaxpr, has_pmap = _traced_without_a_mesh(step, hardware)
        named = _named_mesh(jaxpr) if jaxpr else None
        if named and has_pmap:  # It moves its arguments to its own devices, wherever they are.
            specs = jit.mapped_specs(jaxpr)
            numbers = range(len(step.slots))
            places = [ArrayPlace(named, specs.get(number, PartitionSpec())) for number in numbers]
            return Arrangement(named, places, is_set=False)
    if own is None:
        _require_no_bare_spec(step)
    where = as_they_are(step.arrays, own or named or ONE_DEVICE, step.jit.sharding_of)
    return where if own else dataclasses.replace(where, is_set=False)


def _require_no_bare_spec(step: Step) -> None:
    """JAX refuses one where no mesh is set. To replicate the array instead would hide that."""
    for item in step.items:
        is_abstract = isinstance(item.value, jax.ShapeDtypeStruct)
        if is_abstract and isinstance(jit.bare_spec(item.value), PartitionSpec):
            raise ValueError(
                f"{item.path} has a spec but no mesh, and none is set. "
                "Pass plan=jv.Plan({'data': 8}), with your axes, or call this under jax.set_mesh."
            )


def _could_feed_a_pmap(info: LeafInfo) -> bool:
    """Whether the array is whole on each device, or has one row on each."""
    if info.status != "placed" or info.mesh is None:
        return True
    lengths = zip(info.shape, info.shard_shape, strict=True)
    return all(whole == part or (whole, part) == (info.mesh.size, 1) for whole, part in lengths)


def _traced_without_a_mesh(step: Step, hardware: Hardware | None) -> tuple[Any, bool]:
    """The jaxpr, or None if the step cannot be traced so, and whether it calls a `pmap`."""
    call = step.call()
    with (
        stand_ins.isolated(hardware=hardware),
        pmaps_on(stand_ins.stand_in_devices) as pmap_sizes,
        machine.under_mesh(None),
    ):
        try:
            traced = jax.jit(call).trace(*call.structs([None] * len(step.slots)))
        except Exception:
            if pmap_sizes:
                raise
            return None, False  # It may need its mesh. Any other fault is raised by lowering.
    return traced.jaxpr.jaxpr, bool(pmap_sizes)


def _named_mesh(jaxpr: Any) -> DeviceMesh | None:
    """The first mesh of a `shard_map`, or of a sharding in a constraint or an inner `jit`."""
    for equation in equations(jaxpr):
        for value in jax.tree.leaves(dict(equation.params)):
            mesh = value.mesh if isinstance(value, NamedSharding) else value
            if isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) and not mesh.empty:
                return read_mesh(mesh.abstract_mesh)
    return None
