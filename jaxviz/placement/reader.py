"""Reading a tree's metadata into a `Placement`."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from msgspec.structs import replace

from jaxviz.display import Shown
from jaxviz.placement import trees
from jaxviz.placement.devices import DeviceMesh, as_device
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.specs import LeafInfo, padded, partitions, problems

_NUMBERS = (bool, int, float, complex)


def inspect(tree: Any) -> Placement:
    """Record where every leaf of a tree lives. Nothing is copied, allocated or compiled.

    Args:
        tree: Any pytree of arrays or `ShapeDtypeStruct`s, a Flax or Equinox model, or one array.
            A `Step` stands for its arguments.

    Returns:
        A `Placement`, which draws itself at the end of a notebook cell.

    Example:
        >>> tree = jv.Plan("data=8", {"w": P("data")}).place({"w": jnp.ones((16, 4))})
        >>> jv.inspect(tree)["w"].shard_shape
        (2, 4)
    """
    tree = as_tree(tree)
    if isinstance(tree, Placement):
        return tree
    if isinstance(tree, Leaf):
        return Placement((Leaf(tree.path, tree.info),))
    if isinstance(tree, Shown):
        raise TypeError(
            f"Expected a tree of arrays, not a {type(tree).__name__}. "
            "To see what a plan would do, pass plan.preview(tree)."
        )
    return read_items(trees.flatten(tree)[0])


def as_tree(given: Any) -> Any:
    """A `Step` stands for the placement of its arguments. Anything else stands for itself."""
    placement = getattr(given, "placement", None)
    return placement if isinstance(placement, Placement) else given


def read_items(items: Sequence[trees.TreeLeaf]) -> Placement:
    reader = _InfoReader(items)
    first_paths: dict[int, str] = {}
    paths = cache(lambda: {item.path for item in items})
    leaves = []
    for item in items:
        info = reader.info(item)
        first = item.path
        # Only real arrays can be tied. A struct or a number used twice stands for two arrays.
        if not info.abstract and isinstance(item.value, jax.Array | jax.Ref | np.ndarray):
            first = first_paths.setdefault(id(item.value), item.path)
        elif isinstance(item.value, Leaf) and item.value.tied_to:
            twin = item.path.removesuffix(item.value.path) + item.value.tied_to
            first = twin if twin in paths() else first
        leaves.append(Leaf(item.path, info, None if first == item.path else first))
    return Placement(tuple(leaves))


def read_mesh(mesh: Any) -> DeviceMesh:
    abstract = isinstance(mesh, AbstractMesh)
    return DeviceMesh(
        tuple(map(str, mesh.axis_names)),
        tuple(mesh.axis_sizes),
        tuple(kind.name for kind in mesh.axis_types),
        None if abstract else tuple(map(as_device, mesh.devices.flat)),
    )


def dtype_named(name: str) -> Any:
    """The dtype that JAX would hold. NumPy knows every name but those of PRNG keys."""
    if not name.startswith("key<"):
        return jax.dtypes.canonicalize_dtype(np.dtype(name))
    kind = name[4:-1].replace("fry", "threefry2x32").replace("urbg", "unsafe_rbg")
    return jax.eval_shape(lambda: jax.random.key(0, impl=kind)).dtype


def item_bits(dtype: Any) -> int:
    if dtype == jax.dtypes.float0 or jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return 8 * dtype.itemsize
    return jax.dtypes.itemsize_bits(dtype)


class _InfoReader:
    """Reads each distinct mesh and sharding once, however many leaves share it."""

    def __init__(self, items: Sequence[trees.TreeLeaf]) -> None:
        self._items = items
        self._mesh = cache(self._read_mesh)
        self._array = cache(self._read_array)

    def _read_mesh(self, mesh: Any) -> DeviceMesh:
        """An abstract mesh stands for the tree's concrete mesh of the same axes, if it has one.

        `nnx.eval_shape` under `jax.set_mesh` leaves such meshes, and `jit` reads them that way.
        """
        own = read_mesh(mesh)
        if not own.planned:
            return own
        twins = {other for other in self._real_meshes if replace(other, real_devices=None) == own}
        return twins.pop() if len(twins) == 1 else own

    @cached_property
    def _real_meshes(self) -> list[DeviceMesh]:
        meshes = set()
        for item in self._items:
            with suppress(AttributeError, TypeError):  # It has no mesh, or only a bare spec.
                meshes.add(item.value.sharding.mesh)
        return [read_mesh(mesh) for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty]

    def info(self, item: trees.TreeLeaf) -> LeafInfo:
        value, context = item.value, item.context
        if isinstance(value, Leaf):
            is_optimizer = value.info.optimizer or (context.optimizer and not value.info.role)
            return replace(value.info, optimizer=is_optimizer)
        if isinstance(value, jax.ShapeDtypeStruct):
            try:
                sharding = value.sharding
            except TypeError:  # A bare spec outside a mesh context.
                from jaxviz._jax_internals import jit  # No other leaf needs it.

                sharding = None
                context = context._replace(annotation=trees.plain_entries(jit.bare_spec(value)))
            return self._array(value.shape, value.dtype, sharding, context, abstract=True)
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{item.path} is a tracer: inside jit, grad or vmap a value has no placement yet. "
                "Inspect the function's arguments or result outside it, or print a sharding from "
                "inside with jax.debug.inspect_array_sharding(x, callback=print)."
            )
        if isinstance(value, jax.Array | jax.Ref):
            gone = isinstance(value, jax.Array) and value.is_deleted()
            committed = getattr(value, "committed", True)
            return self._array(value.shape, value.dtype, value.sharding, context, committed, gone)
        if isinstance(value, _NUMBERS) and context.equinox:
            return _not_array(value, "Equinox treats a Python number as a setting, not an array.")
        if isinstance(value, (np.ndarray, np.generic, *_NUMBERS)):
            array = np.asarray(value)
            if _jax_can_hold(array.dtype):
                return self._array(array.shape, array.dtype, None, context)
            return _not_array(value, f"JAX has no arrays of dtype {array.dtype}.")
        if dataclasses.is_dataclass(value):
            return _not_array(
                value,
                "A plain dataclass hides its arrays from JAX. "
                "Decorate the class with @jax.tree_util.register_dataclass.",
            )
        return _not_array(value, "JAX cannot place this or look inside it.")

    def _read_array(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        sharding: Any,
        context: trees.LeafContext,
        committed: bool = True,
        deleted: bool = False,
        abstract: bool = False,
    ) -> LeafInfo:
        if not all(isinstance(length, int | np.integer) for length in shape):
            note = f"Shape {shape} is symbolic, so its size is unknown."
            return LeafInfo((), "ShapeDtypeStruct", 0, "not-array", note=note)
        info = LeafInfo(
            tuple(map(int, shape)),
            str(dtype),
            item_bits(dtype),
            "unplaced" if abstract else "host",
            abstract=abstract,
            annotation=context.annotation,
            eager=context.eager and context.annotation is not None,
            optimizer=context.optimizer,
        )
        is_named = isinstance(sharding, NamedSharding)
        if sharding is None or (abstract and is_named and sharding.mesh.empty):
            return info
        memory = sharding.memory_kind or "device"
        info = replace(info, status="placed", committed=committed, memory=memory)
        if is_named:
            info = on_named_mesh(info, self._mesh(sharding.mesh), sharding.spec)
        else:
            info = _on_unnamed_devices(info, sharding)
        if deleted:
            return replace(info, status="deleted", note="Deleted or donated: its buffers are gone.")
        return info


def on_named_mesh(info: LeafInfo, mesh: DeviceMesh, spec: Any) -> LeafInfo:
    """`spec` is a `PartitionSpec`, or its entries as a checkpoint keeps them."""
    entries = trees.plain_entries(spec)
    notes = [problem.message for problem in problems(info.shape, entries, mesh.sizes)]
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in partitions(spec)):
        notes.append("The compiler chooses an UNCONSTRAINED dimension, so the shards are unknown.")
    return replace(
        info,
        status="invalid" if notes else "placed",
        mesh=mesh,
        spec=padded(entries, len(info.shape)),
        unreduced=tuple(sorted(map(str, getattr(spec, "unreduced", ())))),
        note=" ".join(notes),
    )


def _on_unnamed_devices(info: LeafInfo, sharding: Any) -> LeafInfo:
    """A sharding without axis names gets a mesh with one made-up axis per split dimension."""
    if len(sharding.device_set) == 1:
        lone = DeviceMesh((), (), (), tuple(map(as_device, sharding.device_set)))
        return replace(info, mesh=lone)
    starts = {}
    for device, index in sharding.devices_indices_map(info.shape).items():
        starts[as_device(device)] = tuple(getattr(part, "start", part) or 0 for part in index)
    counts = [len(set(column)) for column in zip(*starts.values(), strict=True)]
    spec = tuple(f"dim{number}" if n > 1 else None for number, n in enumerate(counts))
    sizes = {name: n for name, n in zip(spec, counts, strict=True) if name}
    sizes["replica"] = len(starts) // math.prod(counts)
    devices = tuple(sorted(starts, key=lambda device: (starts[device], device)))
    mesh = DeviceMesh(tuple(sizes), tuple(sizes.values()), ("Auto",) * len(sizes), devices)
    note = f"A {type(sharding).__name__} has no axis names; these are made up."
    return replace(info, mesh=mesh, spec=spec, note=note)


@cache
def _jax_can_hold(dtype: np.dtype) -> bool:
    if dtype.kind in "mM" or dtype.type in (np.longdouble, np.clongdouble):
        return False
    return dtype in (np.bool_, jax.dtypes.float0) or jax.dtypes.issubdtype(dtype, np.number)


def _not_array(value: Any, note: str) -> LeafInfo:
    return LeafInfo((), type(value).__name__, 0, "not-array", note=note)
