"""Predict the bytes on a device. A wrong number is compared with what the usual slips give."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require


def _elements(leaf: Leaf) -> int:
    return math.prod(leaf.info.shard_shape)


# What each slip counts for one leaf.
_SLIPS: dict[str, Callable[[Leaf], float]] = {
    "That is one whole copy. A device holds only its shard.": lambda leaf: leaf.nbytes,
    "That is an even share for every device. But devices along an axis that a spec does not "
    "name hold copies of one shard.": lambda leaf: leaf.nbytes / len(leaf.devices),
    "That is the total over all devices.": lambda leaf: leaf.shard_bytes * len(leaf.devices),
    "That counts elements. Multiply by the bytes of each.": _elements,
    "That takes 4 bytes for every element, but bfloat16 has 2.": lambda leaf: 4 * _elements(leaf),
    "That takes 2 bytes for every element, but float32 has 4.": lambda leaf: 2 * _elements(leaf),
    "That leaves out what is replicated, which every device holds whole.": lambda leaf: (
        0 if leaf.shard_shape == leaf.shape else leaf.shard_bytes
    ),
    "That leaves out Adam's moments.": lambda x: x.shard_bytes if "params/" in x.path else 0,
    "That counts one of Adam's two moments.": lambda x: 0 if "nu/" in x.path else x.shard_bytes,
}


def array_bytes() -> Exercise:
    tree = {"kernel": jax.ShapeDtypeStruct((4096, 1024), "float32")}
    return _predict(Plan(common.MESH, {"kernel": P(None, "data")}).preview(tree), "kernel")


def state_bytes() -> Exercise:
    shapes = {"embedding": (1000, 64), "kernel": (64, 256), "bias": (256,)}
    tree = {}
    for part, dtype in {"params": "bfloat16", "mu": "float32", "nu": "float32"}.items():
        tree[part] = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    plan = Plan(common.MESH, {"embedding": P("data", None), "kernel": P("data", "model")})
    return _predict(plan.preview(tree), *(f"params/{name}" for name in shapes))


def _predict(placement: Placement, *drawn: str) -> Exercise:
    right = common.fullest(placement)

    def judge(nbytes: Any) -> Verdict:
        nbytes = nbytes.item() if getattr(nbytes, "shape", None) == () else nbytes
        require(nbytes, Real, "a number of bytes, such as 512 * 128 * 4")
        if nbytes == right:
            hint = f"Each device holds {right:,} bytes, which is {size(right)}."
            return Verdict(True, hint, common.device_map(placement))
        slips = [hint for hint, slip in _SLIPS.items() if 0 < nbytes == sum(map(slip, placement))]
        otherwise = (
            f"That is too {'many' if nbytes > right else 'few'}. Read the shape of one shard off "
            "the picture, and multiply by the bytes of an element."
        )
        if len(placement) > 1:
            otherwise += " Add up every leaf."
        return Verdict(False, " Or: ".join(slips) or otherwise)  # Two slips can give one number.

    # The package's usual pictures would print the answer.
    picture = common.side_by_side(*(common.described(placement[path]) for path in drawn))
    return Exercise(judge, picture=picture)
