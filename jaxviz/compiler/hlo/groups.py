"""Which devices take part in a collective. An id is a row-major position in the mesh."""

import math
import re
from functools import lru_cache

import numpy as np

from jaxviz.compiler.hlo.module import Instruction, UnreadableError, integers
from jaxviz.hardware.timing import most_distinct

_LISTS = r"\{(?:\{[\d,]*\},?)*\}"
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_NAME = r"'(?:[^'\\]|\\.)*'"
_MESH = rf"mesh\[((?:{_NAME}=\d+,?)*)\](?:,? device_ids=\((.*?)\))? \{{((?:{_NAME}|[^}}])*)\}}"


def groups_of(instruction: Instruction, devices: int) -> np.ndarray:
    """One row of ids for each group. For a permute, one for each pair of different devices."""
    found = re.search(
        rf"(replica_groups|source_target_pairs)=({_LISTS}|\[[\d,]+\]<={_IOTA}|{_MESH})(?=,|$)",
        instruction.rest,
    )
    if found is None:
        raise UnreadableError("the form of its groups")
    try:
        groups = _expand(found[2], devices)
    except (ValueError, KeyError) as error:
        raise UnreadableError("the form of its groups") from error
    if found[1] == "source_target_pairs":
        return groups[groups[:, 0] != groups[:, 1]] if found[2] != "{}" else np.empty((0, 2), int)
    if not np.array_equal(np.sort(groups, axis=None), np.arange(devices)):
        raise UnreadableError("groups that do not cover the mesh")
    return groups


@lru_cache(maxsize=64)
def _expand(text: str, devices: int) -> np.ndarray:
    if text == "{}":
        return np.arange(devices)[None]
    if text.startswith("{"):
        return np.array([integers(group) for group in text.split("},")])
    if mesh := re.fullmatch(_MESH, text):
        return _mesh_groups(*mesh.groups(""))
    shape, order = text.split("<=")
    return _ids(order).reshape(integers(shape))


def _ids(text: str) -> np.ndarray:
    """A list of ids, or a count that is reshaped and transposed."""
    if not (iota := re.fullmatch(_IOTA, text)):
        return np.array(integers(text))
    shape = integers(iota[1])
    order = integers(iota[2]) if iota[2] else None
    return np.arange(math.prod(shape)).reshape(shape).transpose(order).ravel()


def _mesh_groups(axes: str, device_ids: str, varying: str) -> np.ndarray:
    """Groups that run along axes or parts of them. 'a':(2)4 is a's factor 4, after a factor 2."""
    sizes = {name: int(size) for name, size in re.findall(rf"({_NAME})=(\d+)", axes)}
    total = math.prod(sizes.values())
    positions = np.arange(total)
    strides = dict(zip(sizes, total // np.cumprod(list(sizes.values())), strict=True))
    firsts, members = positions, 1
    for name, before, length in re.findall(rf"({_NAME})(?::\((\d+)\)(\d+))?", varying):
        length = int(length or sizes[name])
        stride = strides[name] * sizes[name] // (int(before or 1) * length)
        firsts = firsts - positions // stride % length * stride
        members *= length
    ids = _ids(device_ids) if device_ids else positions
    return ids[np.argsort(firsts, kind="stable")].reshape(-1, members)


def extents(groups: np.ndarray, sizes: dict[str, int]) -> dict[str, int]:
    """The mesh axes along which members of a group differ, and how many values each takes."""
    coordinates = np.unravel_index(groups, tuple(sizes.values()))
    lengths = map(most_distinct, coordinates)
    return {axis: length for axis, length in zip(sizes, lengths, strict=True) if length > 1}
