"""Telling parameters from their optimizer moments and from a step's inputs."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from jaxviz.placement import patterns
from jaxviz.placement.devices import Shape
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.roles import INPUT, OPTIMIZER, OTHER, PARAMETER, is_counter, names_weight
from jaxviz.placement.specs import LeafInfo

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


# Telling a step's inputs from its parameters and optimizer state.
#
# What the step updates is state. What it only reads is an input, unless it is built like weights:
# a forward pass updates nothing, and fine-tuning leaves some weights frozen.


_WEIGHTS = re.compile(
    r"(\w+_)?(param(eter)?s?|weights?|model|net|variables|vars|state|frozen|theta)|[wW]\d*(_\w+)?"
)
_DATA = re.compile(
    r"(\w+_)?(batch|data|inputs?|images?|tokens|ids|labels?|targets?|obs|[xy]s?)\d*|[xy]_\w+"
)
_MOMENTS = re.compile(r"[mv]|[mn]u|mom(entum|enta|ents?)?|vel(ocity)?")
_RAW_KEY = ((2,), "uint32")


def with_step_roles(placement: Placement, updated: Collection[str]) -> Placement:
    """A step's arguments, with the roles that they have in it.

    Args:
        placement: The arguments. Each path starts with its argument's name, in the step's order.
        updated: The paths that have a successor in the result, or that change in place.
    """
    updated = set(updated)
    roles = dict(zip(placement.paths, placement.roles, strict=True))
    arguments = _arguments(placement, roles)
    batched = _batched(arguments, updated)
    weights = [
        name
        for name, leaves in arguments.items()
        if name not in batched and _is_weights(name, leaves, updated)
    ]
    # The result of a forward pass can have the shape of its input by chance.
    state = [
        name
        for name, leaves in arguments.items()
        if any(leaf.path in updated for leaf in leaves)
        and (name in weights or not _DATA.fullmatch(name))
        and (len(leaves) > 1 or not weights or _MOMENTS.fullmatch(name))
    ]
    held = [name for name in arguments if name in weights or name in state]
    if not held:
        held = _first_if_weights(arguments)

    changes = {}
    for name in held:
        for leaf in arguments[name]:
            if roles[leaf.path] == INPUT and (leaf.path in updated or name == leaf.path):
                changes[leaf.path] = OTHER if is_counter(leaf.info) else PARAMETER
        if name in state and name not in weights[:1] and _mirrors(name, held[0], arguments):
            changes |= {leaf.path: OPTIMIZER for leaf in arguments[name]}
    read = [name for name in arguments if name not in held]
    changes |= _input_roles([leaf for name in read for leaf in arguments[name]], roles)
    return placement.with_roles({patterns.escape(path): role for path, role in changes.items()})


def _arguments(placement: Placement, roles: dict[str, str]) -> dict[str, list[Leaf]]:
    """The arrays of each argument whose role is still open."""
    arguments = defaultdict(list)
    for leaf in placement:
        is_key = leaf.dtype.startswith("key<") or (leaf.shape, leaf.dtype) == _RAW_KEY
        is_kept_apart = roles[leaf.path] == OTHER and not is_counter(leaf.info)  # Such as a cache.
        if leaf.shape and not (is_key or is_kept_apart or leaf.info.optimizer):
            name, *rest = leaf.path.split("/")
            arguments[f"args/{rest[0]}" if name == "args" and rest else name].append(leaf)
    return arguments


def _batched(arguments: dict[str, list[Leaf]], updated: set[str]) -> set[str]:
    """Bare arrays that a training step only reads, if all such have one number of examples."""
    read = [leaves for leaves in arguments.values() if updated.isdisjoint(x.path for x in leaves)]
    bare = [leaves[0] for leaves in read if leaves[0].path in arguments]
    is_training = any(len(leaves) > 1 and leaves not in read for leaves in arguments.values())
    if is_training and len({leaf.shape[0] for leaf in bare}) == 1:
        return {leaf.path for leaf in bare if len(bare) > 1 or len(read) == 1}
    return set()


def _is_weights(name: str, leaves: list[Leaf], updated: set[str]) -> bool:
    # The arrays of a batch agree on the number of examples.
    is_ragged = len({leaf.shape[0] for leaf in leaves}) > 1
    if any(names_weight(leaf.path) or leaf.info.annotation for leaf in leaves):
        return is_ragged or not _DATA.fullmatch(name)
    if all(is_counter(leaf.info) for leaf in leaves):
        return False
    if _DATA.fullmatch(name):
        return is_ragged and name != "batch" and all(leaf.path in updated for leaf in leaves)
    return is_ragged or bool(_WEIGHTS.fullmatch(name))


def _first_if_weights(arguments: dict[str, list[Leaf]]) -> list[str]:
    """With nothing else to go by, weights come first, as `jax.grad` expects."""
    for name, leaves in arguments.items():
        if not _DATA.fullmatch(name) and not all(is_counter(leaf.info) for leaf in leaves):
            lengths = {others[0].shape[0] for others in arguments.values()}
            is_batched = len(lengths) == 1 and len(leaves) == 1 and len(leaves[0].shape) > 2
            return [] if is_batched else [name]
    return []


def _mirrors(name: str, model: str, arguments: dict[str, list[Leaf]]) -> bool:
    """Whether an argument is moments written by hand: whole copies of the model's shapes."""
    shapes = [leaf.shape for leaf in arguments[model]]
    own = [leaf.shape for leaf in arguments[name]]
    copies = len(own) // len(shapes)
    if name == model or Counter(own) != Counter(shapes * copies):
        return False
    parts = {part for leaf in arguments[name] for part in leaf.path.split("/")[:2]}
    return copies > 1 or any(map(_MOMENTS.fullmatch, parts))


def _input_roles(leaves: list[Leaf], roles: dict[str, str]) -> dict[str, str]:
    """Beside a batch, a vector or a square of another length is a table or a mask."""
    lengths = Counter(leaf.shape[0] for leaf in leaves)
    found = {}
    for leaf in leaves:
        is_plain = leaf.shape[0] == 1 or leaf.shape in (leaf.shape[:1], leaf.shape[:1] * 2)
        is_alone = lengths[leaf.shape[0]] == 1 and len(leaves) > 1
        is_named = roles[leaf.path] == INPUT or _DATA.fullmatch(leaf.path)
        found[leaf.path] = OTHER if is_plain and is_alone and not is_named else INPUT
    return found
