"""Carrying a plan out on real devices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.report import Report
from jaxviz.hardware import machine
from jaxviz.placement import patterns, trees
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.reader import as_tree, dtype_named, read_items
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning import assignment
from jaxviz.text import count, listed

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


def jax_mesh(mesh: DeviceMesh, devices: Sequence[Any] | None) -> Mesh:
    """A JAX mesh in row-major order, like a preview. `jax.make_mesh` may reorder the devices."""
    given = getattr(devices, "devices", devices)
    pool = machine.attached().devices(mesh.size) if given is None else list(np.ravel(given))
    if not all(isinstance(device, jax.Device) for device in pool):
        raise TypeError("devices= takes JAX devices, such as jax.devices()[:4], or a mesh.")
    if not len(pool) == len(set(pool)) == mesh.size:
        raise ValueError(
            f"The mesh needs {count(mesh.size, 'device')}, each once, "
            f"but devices= has {count(len(set(pool)), 'different one')} in a list of {len(pool)}."
        )
    return mesh_on(mesh, pool)


def mesh_on(mesh: DeviceMesh, devices: Sequence[Any]) -> Mesh:
    types = tuple(AxisType[kind] for kind in mesh.axis_types)
    return Mesh(np.array(devices).reshape(mesh.axis_sizes), mesh.axis_names, axis_types=types)


def shardings(plan: "Plan", tree: Any, devices: Sequence[Any] | None) -> Any:
    tree = as_tree(tree)
    items, rebuild = trees.flatten(tree)
    result = rebuild(_sharding_list(plan, read_items(items), devices))
    return {path: result[path] for path in tree.paths} if isinstance(tree, Placement) else result


def abstract(plan: "Plan", tree: Any, devices: Sequence[Any] | None) -> Any:
    tree = as_tree(tree)
    items, rebuild = trees.flatten(tree)
    placement = read_items(items)
    values = []
    for item, leaf, to in zip(
        items, placement, _sharding_list(plan, placement, devices), strict=True
    ):
        if to is None:  # Orbax restores a string wherever the target has one.
            values.append("" if isinstance(item.value, Leaf) else item.value)
            continue
        weak = getattr(item.value, "weak_type", False)
        dtype = dtype_named(leaf.dtype)
        values.append(jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=to, weak_type=weak))
    parts, structure = trees.shallow_flatten(tree)
    return structure.unflatten(map(_in_form_of, parts, structure.flatten_up_to(rebuild(values))))


def _in_form_of(part: Any, rebuilt: Any) -> Any:
    """A placement is rebuilt as a dict by path. Give it the containers that it describes."""
    if not isinstance(part, Placement):
        return rebuilt
    if part.outline is None:
        return trees.nested(rebuilt)
    return jax.tree.map(rebuilt.__getitem__, part.outline)


def place(plan: "Plan", tree: Any, devices: Sequence[Any] | None) -> Any:
    items, rebuild = trees.flatten(as_tree(tree))
    if any(isinstance(item.value, Leaf) for item in items):
        raise ValueError(
            "A Placement or a Step is abstract: it records arrays, not their values. "
            "Pass the tree itself."
        )
    placement = read_items(items)
    _require_values(placement)
    targets = _sharding_list(plan, placement, devices)
    mesh = jax_mesh(plan.device_mesh, devices)
    planned = assignment.preview_of(plan, placement)
    machine.require_memory(dict.fromkeys(mesh.devices.flat, sum(planned.bytes_per_mesh.values())))
    pairs = zip(items, targets, strict=True)
    with machine.under_mesh(mesh):  # Whatever mesh the caller has set may have other devices.
        placed = rebuild([_put(item.value, to) if to else item.value for item, to in pairs])
    # nnx shards new optimizer state by annotation. Update each annotation that a rule overrode.
    if any(item.context.eager and item.context.annotation is not None for item in items):
        for item, leaf in zip(trees.flatten(placed)[0], planned, strict=True):
            if item.context.annotation != leaf.info.annotation:
                item.box.set_metadata(out_sharding=leaf.info.annotation, mesh=None)
    return placed


def _put(value: Any, sharding: NamedSharding) -> Any:
    source: Any = getattr(value, "sharding", None)
    named = isinstance(source, NamedSharding)
    if isinstance(value, jax.Ref):
        with machine.under_mesh(source.mesh if named else None):
            contents = value[...]
        return jax.new_ref(_put(contents, sharding))
    if named and source.spec.unreduced:
        with machine.under_mesh(source.mesh):
            value = jax.reshard(value, PartitionSpec(*trees.plain_entries(source.spec)))
    placed = jax.device_put(value, sharding)
    # Even with may_alias=False, a shard that is already on its device shares its buffer,
    # and donating the result would then delete the input.
    if source and source.shard_shape(value.shape) == sharding.shard_shape(value.shape):
        placed = jax.device_put(placed, sharding, may_alias=False)
    return jax.block_until_ready(placed)


def _sharding_list(
    plan: "Plan", placement: Placement, devices: Sequence[Any] | None
) -> list[NamedSharding | None]:
    require_valid(plan, placement)
    mesh = jax_mesh(plan.device_mesh, devices)
    result: list[NamedSharding | None] = [None] * len(placement)
    for group in assignment.assign(plan, placement):
        sharding = NamedSharding(mesh, PartitionSpec(*group.spec))
        for index in group.members:
            result[index] = sharding
    return result


def _require_values(placement: Placement) -> None:
    if placement.leaves and all(leaf.status == "not-array" for leaf in placement):
        raise ValueError(
            f"There is no array to place: {placement.leaves[0]} "
            "For a linen module, pass the variables that its init returns."
        )
    if empty := [leaf.path for leaf in placement if leaf.info.abstract]:
        raise ValueError(
            f"The tree is abstract: there are no values to place for {count(len(empty), 'leaf')}"
            f" ({listed(patterns.labels(empty), 1)}). The preview is exact without them. "
            "To create them already sharded, use jax.jit(init, out_shardings=plan.shardings(tree))."
        )
    if deleted := [leaf.path for leaf in placement if leaf.status == "deleted"]:
        raise ValueError(
            f"Deleted or donated arrays cannot be placed: {listed(patterns.labels(deleted))}. "
            "Pass the tree that the donating call returned."
        )


def require_valid(plan: "Plan", placement: Placement) -> Report:
    """Raise on the plan's errors, and return its warnings."""
    report = assignment.check_plan(plan, placement)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if errors:
        raise ValueError(
            "JAX would refuse this plan for this tree. Correct the following, "
            f"or use plan.repair(tree).\n\n{Report(errors)}"
        )
    return report
