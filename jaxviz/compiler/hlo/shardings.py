"""From XLA's shardings, which number devices, to specs, which name mesh axes."""

import itertools
import math
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxviz.compiler.hlo import groups
from jaxviz.compiler.hlo.module import UnreadableError, expecting, integers, parts_of
from jaxviz.compiler.records import Array
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.specs import Entries, entry_of, padded, used_axes
from jaxviz.text import listed

# A factor of a device's number: (number // stride) % length.
Factor = tuple[int, int]


class Sharding(NamedTuple):
    """`mesh` is the step's, with an axis cut into parts where a dimension uses only a part."""

    mesh: DeviceMesh
    spec: Entries = ()
    manual: tuple[str, ...] = ()
    unreduced: tuple[str, ...] = ()

    @property
    def axes(self) -> set[str]:
        """The axes of the step's mesh along which devices hold different data."""
        names = [*used_axes(self.spec), *self.manual, *self.unreduced]
        return {re.sub(r":\d+\Z", "", name) for name in names}


@lru_cache(maxsize=1024)
def read(text: str, mesh: DeviceMesh) -> Sharding:
    with expecting(f"the sharding {text[:80]}"):
        dimensions, manual, unreduced = _coordinates(text, mesh.size)
        factors = [_factors(x, mesh) for x in (*dimensions, manual, unreduced)]
        parts = _parts(mesh, list(itertools.chain(*factors)))
        *entries, manual_axes, unreduced_axes = (_names(x, parts) for x in factors)
    if len(parts) > len(mesh.axis_names):
        sizes = tuple(length for _, length in parts.values())
        mesh = DeviceMesh(tuple(parts), sizes, ("Auto",) * len(parts))
    return Sharding(mesh, tuple(map(entry_of, entries)), manual_axes, unreduced_axes)


def describe(array: Array, text: str, mesh: DeviceMesh) -> tuple[LeafInfo, tuple[str, ...]]:
    """An array with this sharding, and the axes that a `shard_map` around it maps over."""
    sharding = read(text, mesh)
    if len(sharding.spec) not in (0, len(array.shape)):
        raise UnreadableError(f"the sharding {text[:80]}")
    note = ""
    if sharding.manual:
        axes = listed([repr(axis) for axis in sharding.manual])
        note = f"Inside shard_map: along {axes}, each device has its own array of this shape."
    info = LeafInfo(
        array.shape,
        array.jax_dtype,
        array.item_bits,
        "placed",
        mesh=sharding.mesh,
        spec=padded(sharding.spec, len(array.shape)),
        unreduced=sharding.unreduced,
        committed=True,
        abstract=True,
        note=note,
    )
    return info, sharding.manual


def shard_of_each_device(text: str, devices: int) -> np.ndarray:
    """One row for each device, with the number of its shard along every dimension."""
    return np.stack([np.zeros(devices, int), *_coordinates(text, devices)[0]], axis=1)


def _coordinates(text: str, devices: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Each device's place along each dimension, and among the manual and the unreduced ones."""
    same, own = np.zeros(devices, int), np.arange(devices)
    if text.startswith("{mesh[]"):  # An array that is on no mesh goes to every device.
        return [], same, same
    if text.startswith("{mesh["):
        return _named_coordinates(text, devices)
    if not (found := re.match(r"\{devices=\[([\d,]+)\](?:<=)?([^ }]+)", text)):
        if text and not re.match(r"\{(replicated|manual|unreduced|maximal)", text):
            raise UnreadableError(f"the sharding {text[:80]}")
        return [], own if "manual" in text else same, own if "unreduced" in text else same
    places = np.argsort(groups.ids(found[2], devices))
    dimensions = list(np.unravel_index(places, integers(found[1])))
    if "last_tile_dim_replicate" in text:
        return dimensions[:-1], same, same
    kinds = re.findall(r"manual|replicated|unreduced", text.partition("last_tile_dims")[2])
    last = {kind: dimensions.pop() for kind in reversed(kinds)}
    return dimensions, last.get("manual", same), last.get("unreduced", same)


def _named_coordinates(text: str, devices: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """As newer versions of XLA write it: {mesh['a'=2,'b'=4], [{'b'}, {}], manual={'a'}}."""
    axes, *rest = parts_of(text)
    order = re.search(r"device_ids=\((.*?)\)(?=,|\}|$)", text)
    places = np.argsort(groups.ids(order[1], devices)) if order else np.arange(devices)
    same = np.zeros(devices, int)
    dimensions, special = [], {"manual": same, "unreduced": same}
    for part in rest:
        kind, _, names = part.partition("=")
        if part.startswith("["):
            dimensions = [groups.along(axes, x, devices)[places] for x in parts_of(part) if x]
        elif kind in special:
            special[kind] = groups.along(axes, names, devices)[places] if names else places
    return dimensions, special["manual"], special["unreduced"]


def _factors(coordinate: np.ndarray, mesh: DeviceMesh) -> list[Factor]:
    """The factors of a device's number that give this coordinate, the most significant first."""
    factors: list[Factor] = []
    devices, rebuilt, weight = np.arange(mesh.size), np.zeros(mesh.size, int), 1
    ends = _strides(mesh)
    while weight <= coordinate.max():
        stride = int(np.flatnonzero(coordinate == weight)[0])
        room = min(end for end in ends if end > stride) // stride
        steps = coordinate[stride * np.arange(room)] == weight * np.arange(room)
        length = room if steps.all() else int(steps.argmin())
        if length < 2:
            break
        factors.insert(0, (stride, length))
        rebuilt += devices // stride % length * weight
        weight *= length
    if not np.array_equal(rebuilt, coordinate):
        raise UnreadableError("an order of devices that no spec gives")
    return factors


def _strides(mesh: DeviceMesh) -> list[int]:
    """The mesh's size, then the distance between neighbours along each axis."""
    return [math.prod(mesh.axis_sizes[axis:]) for axis in range(len(mesh.axis_sizes) + 1)]


def _parts(mesh: DeviceMesh, used: list[Factor]) -> dict[str, Factor]:
    """The mesh's axes by name, cut wherever a used factor starts or ends."""
    cuts = {stride for stride, _ in used} | {stride * length for stride, length in used}
    parts = {}
    for axis, (end, start) in zip(mesh.axis_names, itertools.pairwise(_strides(mesh)), strict=True):
        inner = sorted((cut for cut in cuts if start < cut < end), reverse=True)
        for number, (high, low) in enumerate(itertools.pairwise([end, *inner, start])):
            if high % low:
                raise UnreadableError("an order of devices that no spec gives")
            parts[f"{axis}:{number}" if inner else axis] = (low, high // low)
    return parts


def _names(factors: list[Factor], parts: dict[str, Factor]) -> tuple[str, ...]:
    names = []
    for stride, length in factors:
        for name, (start, size) in parts.items():
            if size > 1 and stride <= start < stride * length:
                names.append(name)
    return tuple(names)
