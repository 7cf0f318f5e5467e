"""Which parameter each leaf of an optimizer's state belongs to."""

import math
from collections import defaultdict
from collections.abc import Iterator

from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Leaf, Placement

Owners = dict[str, list[Leaf]]
_MOST_OWNERS = 8  # A tail that more leaves share identifies none of them.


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


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]
