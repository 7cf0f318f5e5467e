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
    # When the parameters are one bare array, its moments' paths have nothing of its own.
    fallback = others if len(others) == 1 else []
    found = {
        leaf.path: next((by_tail[t] for t in _tails(leaf.path) if t in by_tail), fallback)
        for leaf in state
    }
    return {path: leaves for path, leaves in found.items() if 0 < len(leaves) <= _MOST_OWNERS}


def is_moment(info: LeafInfo, candidates: list[Leaf]) -> bool:
    """Shaped like its parameter, unlike a factor or Adafactor's one-element placeholders."""
    return math.prod(info.shape) > 1 and any(c.shape == info.shape for c in candidates)


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]
