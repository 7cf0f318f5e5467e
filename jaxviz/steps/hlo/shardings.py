"""From XLA's shardings and replica groups, which number devices, to mesh axes."""

import itertools
import math
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxviz.hardware.links import most_distinct
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entries, LeafInfo, entry_of, padded, used_axes
from jaxviz.steps.hlo.module import Instruction, UnreadableError, expecting, integers, parts_of
from jaxviz.steps.records import Array
from jaxviz.text import listed

_LISTS = r"\{(?:\{[\d,]*\},?)*\}"
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_NAME = r"'(?:[^'\\]|\\.)*'"
_MESH = rf"mesh\[((?:{_NAME}=\d+,?)*)\](?:,? device_ids=\((.*?)\))? \{{((?:{_NAME}|[^}}'])*)\}}"
_GROUPS = re.compile(
    rf"(replica_groups|source_target_pairs)=({_LISTS}|\[[\d,]+\]<={_IOTA}|{_MESH})(?=,|$)"
)


def groups_of(instruction: Instruction, devices: int) -> np.ndarray:
    """One row of ids for each group. For a permute, one for each pair of different devices."""
    if (found := _GROUPS.search(instruction.rest)) is None:
        raise UnreadableError("the form of its groups")
    with expecting("the form of its groups"):
        return _checked(found[1], found[2], devices)


@lru_cache(maxsize=64)
def _checked(attribute: str, text: str, devices: int) -> np.ndarray:
    groups = _expand(text, devices)
    if attribute == "source_target_pairs":
        return groups[groups[:, 0] != groups[:, 1]] if text != "{}" else np.empty((0, 2), int)
    if not np.array_equal(np.sort(groups, axis=None), np.arange(devices)):
        raise UnreadableError("groups that do not cover the mesh")
    return groups


def _expand(text: str, devices: int) -> np.ndarray:
    if text == "{}":
        return np.arange(devices)[None]
    if text.startswith("{"):
        return np.array([integers(group) for group in text.split("},")])
    if mesh := re.fullmatch(_MESH, text):
        axes, order, varying = mesh.groups("")
        place = along(axes, varying, devices)
        in_order = ids(order, devices) if order else np.arange(devices)
        # Those with the same place are in different groups, in the same order for every place.
        return in_order[np.argsort(place, kind="stable")].reshape(place.max() + 1, -1).T
    shape, order = text.split("<=")
    return ids(order, devices).reshape(integers(shape))


def ids(text: str, devices: int) -> np.ndarray:
    """A list of ids, or a count that is reshaped and transposed."""
    iota = re.fullmatch(_IOTA, text)
    numbers = integers(iota[1] if iota else text)
    if (math.prod(numbers) if iota else len(numbers)) != devices:
        raise UnreadableError("devices that do not cover the mesh")
    if not iota:
        return np.array(numbers)
    order = integers(iota[2]) if iota[2] else None
    return np.arange(devices).reshape(numbers).transpose(order).ravel()


def along(axes: str, names: str, devices: int) -> np.ndarray:
    """Each position's place along some axes. 'a':(2)4 is a's factor 4, after a factor 2."""
    sizes = {name: int(size) for name, size in re.findall(rf"({_NAME})=(\d+)", axes)}
    if math.prod(sizes.values()) != devices:
        raise UnreadableError("devices that do not cover the mesh")
    strides = dict(zip(sizes, devices // np.cumprod(list(sizes.values())), strict=True))
    positions, place = np.arange(devices), np.zeros(devices, int)
    for name, before, length in re.findall(rf"({_NAME})(?::\((\d+)\)(\d+))?", names):
        length = int(length or sizes[name])
        stride = int(strides[name]) * sizes[name] // (int(before or 1) * length)
        if not stride:
            raise UnreadableError("a part that is larger than its axis")
        place = place * length + positions // stride % length
    return place


def extents(groups: np.ndarray, sizes: dict[str, int]) -> dict[str, int]:
    """The mesh axes along which members of a group differ, and how many values each takes."""
    coordinates = np.unravel_index(groups, tuple(sizes.values()))
    lengths = map(most_distinct, coordinates)
    return {axis: length for axis, length in zip(sizes, lengths, strict=True) if length > 1}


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
def read_sharding(text: str, mesh: DeviceMesh) -> Sharding:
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
    sharding = read_sharding(text, mesh)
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
    places = np.argsort(ids(found[2], devices))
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
    places = np.argsort(ids(order[1], devices)) if order else np.arange(devices)
    same = np.zeros(devices, int)
    dimensions, special = [], {"manual": same, "unreduced": same}
    for part in rest:
        kind, _, names = part.partition("=")
        if part.startswith("["):
            dimensions = [along(axes, x, devices)[places] for x in parts_of(part) if x]
        elif kind in special:
            special[kind] = along(axes, names, devices)[places] if names else places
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
