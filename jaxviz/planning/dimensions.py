"""Which dimension of a weight each kind of parallelism should split."""

import re
from typing import NamedTuple

from jaxviz.placement.specs import Entries
from jaxviz.planning.layers import Kind, Model, Weight

# Flax's logical names, as T5X and MaxText use them.
_LOGICAL = {
    "tensor": re.compile(r"((q|kv|cache)_)?heads|joined_kv|mlp(_moe)?|vocab"),
    "experts": re.compile(r"exp(erts?)?"),
    "layers": re.compile(r"(\w+_)?layers?|stack"),
    "batch": re.compile(r"(cache_)?batch"),
}


class Dimensions(NamedTuple):
    """Indices into a shape. `tensor` has the choices for the model axis, the best first."""

    tensor: tuple[int, ...] = ()
    experts: int | None = None
    layers: int | None = None
    batch: int | None = None


def dimensions_of(weight: Weight, annotation: Entries | None, model: Model) -> Dimensions:
    """What the weight's annotation says and, where it says nothing, what its name and shape do."""
    if weight.kind is Kind.VECTOR:
        return Dimensions()
    stated = {}
    for dimension, name in enumerate((annotation or ())[: len(weight.shape)]):
        for part, names in _LOGICAL.items():
            if isinstance(name, str) and names.fullmatch(name):
                stated[part] = dimension
    if weight.kind is Kind.CACHE:
        guess = _of_cache(weight.shape)
    else:
        guess = _of_weight(weight, stated.get("layers", model.layer_axis(weight)), model)
    return Dimensions(
        (stated["tensor"],) if "tensor" in stated else guess.tensor,
        stated.get("experts", guess.experts),
        guess.layers,
        stated.get("batch", guess.batch),
    )


def _of_cache(shape: tuple[int, ...]) -> Dimensions:
    """A KV cache ends in (batch, time, heads, head) or (batch, heads, time, head)."""
    rank = len(shape)
    if rank < 4:
        return Dimensions(batch=0)
    return Dimensions((min(rank - 2, rank - 3, key=shape.__getitem__),), batch=rank - 4)


def _of_weight(weight: Weight, layers: int | None, model: Model) -> Dimensions:
    shape, kind = weight.shape, weight.kind
    own = [dimension for dimension in range(len(shape)) if dimension != layers]
    if len(own) < 2 or kind in (Kind.ROUTER, Kind.NARROW):
        return Dimensions(layers=layers)
    *outer, inputs, outputs = own
    if weight.transposed:  # A convolution has its smaller window dimensions last.
        outputs, inputs = sorted(sorted(own, key=lambda dimension: -shape[dimension])[:2])
    larger_first = tuple(sorted((outputs, inputs), key=lambda dimension: -shape[dimension]))

    if kind is Kind.VOCABULARY:
        return Dimensions(larger_first[:1], layers=layers)
    if kind is Kind.QKV:
        heads = None if weight.transposed else _heads_of_qkv(weight, own)
        return Dimensions((outputs if heads is None else heads,), layers=layers)
    if kind is Kind.OUT:
        has_heads = len(outer) == 1 and not weight.transposed and shape[inputs] < shape[outputs]
        return Dimensions((outer[-1] if has_heads else inputs,), layers=layers)
    if kind is Kind.UNKNOWN:
        experts = outer[-1] if outer and model.is_expert(weight) else None
        width = model.width(weight)
        width_last = sorted(larger_first, key=lambda dimension: shape[dimension] == width)
        return Dimensions(tuple(width_last), experts, layers)

    hidden = outputs if kind is Kind.UP else inputs
    if shape[hidden] == model.width(weight) and shape[inputs] != shape[outputs]:
        hidden = inputs if kind is Kind.UP else outputs
    # Gate and up may be one weight: (width, 2, hidden), or Gemma's (2, width, hidden).
    if outer and (shape[inputs] == 2 or weight.name == "gating_einsum"):
        outer.pop()
    return Dimensions((hidden,), outer[0] if len(outer) == 1 else None, layers)


def _heads_of_qkv(weight: Weight, own: list[int]) -> int | None:
    """Heads come last but for the head size, and on either side of the width. None if flat."""
    shape = weight.shape
    *outer, last = own
    width = max(outer, key=shape.__getitem__)
    others = [dimension for dimension in outer if dimension != width]
    if not others:
        return None
    is_fused = len(others) == 1 and shape[others[0]] == 3 and "qkv" in weight.name
    follows_width = others[-1] > width
    return others[-1] if not is_fused and (follows_width or shape[last] < shape[width]) else None
