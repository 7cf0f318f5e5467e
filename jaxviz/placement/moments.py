"""Which parameter each leaf of an optimizer's state belongs to."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.roles import OPTIMIZER
from jaxviz.placement.shapes import Shape

Owners = dict[str, list[Leaf]]
_MOST_OWNERS = 8  # A tail that more leaves share identifies none of them.


class Pair(NamedTuple):
    """Indices of two leaves, and what the optimizer calls that moment, such as "mu"."""

    moment: int
    parameter: int
    name: str


def owners(placement: Placement) -> Owners:
    """For each optimizer leaf, the other leaves that share the longest tail of its path."""
    state = [leaf for leaf in placement if leaf.info.optimizer and leaf.shape]
    if not state:
        return {}
    others = [leaf for leaf in placement if not leaf.info.optimizer and leaf.shape]
    by_tail = defaultdict(list)
    for leaf in others:
        for tail in _tails(leaf.path):
            by_tail[tail].append(leaf)
    # A parameter that is one bare array has no path for its moments to share.
    fallback = others if len(others) == 1 else []
    found = {}
    for leaf in state:
        leaves = next((by_tail[tail] for tail in _tails(leaf.path) if tail in by_tail), fallback)
        if 0 < len(leaves) <= _MOST_OWNERS:
            found[leaf.path] = leaves
    return found


def is_moment(info: LeafInfo, candidates: list[Leaf]) -> bool:
    """Whether the leaf has its parameter's shape. Adafactor's factors and placeholders do not."""
    return math.prod(info.shape) > 1 and any(c.shape == info.shape for c in candidates)


def moments_of(placement: Placement) -> list[Pair]:
    """A moment has its parameter's shape, and its path ends like the parameter's."""
    if OPTIMIZER not in placement.roles:
        return []
    shapes = tuple(leaf.info.shape for leaf in placement.leaves)
    return _pairs(placement.paths, shapes, placement.roles)


@lru_cache(maxsize=2)  # No edit in the explorer changes the arguments.
def _pairs(paths: tuple[str, ...], shapes: tuple[Shape, ...], roles: tuple[str, ...]) -> list[Pair]:
    depths = [path.count("/") for path in paths]
    arrays = sorted((i for i, shape in enumerate(shapes) if shape), key=depths.__getitem__)
    # Dense_0/kernel ends the head's path and every block's too, but only the shallowest one's
    # moments have no longer tail in common with it.
    shallowest: dict[tuple[str, Shape], list[int]] = {}
    for index in arrays:
        for tail in _tails(paths[index]) if roles[index] != OPTIMIZER else ():
            rivals = shallowest.setdefault((tail, shapes[index]), [])
            if not rivals or depths[rivals[0]] == depths[index]:
                rivals.append(index)
    pairs = []
    for index in sorted(arrays):
        path = paths[index]
        for tail in _tails(path) if roles[index] == OPTIMIZER else ():
            if rivals := shallowest.get((tail, shapes[index]), []):
                if len(rivals) <= _MOST_OWNERS:
                    nearest = max(rivals, key=lambda rival: _shared_start(paths[rival], path))
                    pairs.append(Pair(index, nearest, _name(path.removesuffix(tail))))
                break
    return pairs


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _shared_start(one: str, other: str) -> int:
    """Of two models with the same layers, the nearer one in the tree is the moment's."""
    pairs = zip(one.split("/"), other.split("/"), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _name(start_of_path: str) -> str:
    words = [part for part in start_of_path.split("/") if part and not part.isdigit()]
    return words[-1] if words else "state"
