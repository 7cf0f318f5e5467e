"""Which devices take part in a collective. An id is a row-major position in the mesh."""

import math
import re
from functools import lru_cache

import numpy as np

from jaxviz.compiler.hlo.module import Instruction, UnreadableError, expecting, integers
from jaxviz.hardware.links import most_distinct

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
