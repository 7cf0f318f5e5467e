"""Operations that round a little differently on each run, as they may once they are sharded.

Sharding splits a sum into partial sums, and lets the compiler fuse operations another way. So the
terms of each sum are moved, and so is the result of each operation that rounds. The moves are a few
times larger than real ones, so that a comparison that real rounding can flip is flipped here too.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TABLE_LENGTH = 2**16
_STRETCHES = (4, 32, 256, 2048)

_PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_RUNNING_SUMS = {"reduce_sum", "reduce_window_sum", "cumsum"}
_SUMS = {
    *(*_RUNNING_SUMS, "reduce_prod", "cumprod", "cumlogsumexp"),
    *("scatter-add", "scatter-sub", "scatter-mul", "select_and_scatter_add"),
    *("fft", "cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"),
}
_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "atan", "atan2", "sinh", "cosh", "tanh", "lgamma", "digamma"),
}


def epsilon(dtype: Any) -> float:
    """The rounding step of a type; 0 for an exact one."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def is_half(dtype: Any) -> bool:
    """Whether a type is one of the two floats of 16 bits."""
    return dtype in (jnp.bfloat16, jnp.float16)


def _rounds(dtype: Any) -> bool:
    """Types of 8 bits or fewer only store values. Compilers never skip or repeat their rounding."""
    return bool(epsilon(dtype)) and dtype.itemsize > 1


class Noise(NamedTuple):
    """The random numbers of one run. They are arguments, so that all runs share one compilation."""

    table: Any
    multiplier: Any
    sign: Any


@cache
def noise_of(run: int) -> Noise:
    """Run 0 has none. Later runs come in opposite pairs, to push a near tie both ways."""
    generator = np.random.default_rng((run + 1) // 2)
    table = 0.7 * generator.standard_normal(_TABLE_LENGTH)
    # Neighbouring terms share a partial sum, and with it an error.
    for stretch in _STRETCHES:
        table += 0.35 * generator.standard_normal(_TABLE_LENGTH // stretch).repeat(stretch)
    sign = np.float32((-1) ** run if run else 0)
    multiplier = generator.integers(2**31, dtype=np.int32) | np.int32(1)
    return Noise(sign * table.astype(np.float32), multiplier, sign)


class Rounding:
    """Applies operations with one run's noise."""

    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._offsets = random.Random(0)

    def apply(self, eqn: Any, bind: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """`bind(*operands)`, moved as far as the operation in `eqn` could be by rounding."""
        name = eqn.primitive.name
        dtype = getattr(eqn.outvars[0].aval, "dtype", None) if eqn.outvars else None
        if dtype is None or not _rounds(dtype):
            return bind(*operands)
        if name in _PRODUCTS or name in _SUMS:
            terms = self._terms(eqn, operands, dtype)
            result = bind(*terms)
            if is_half(dtype) and name in _RUNNING_SUMS:
                # A total in 16 bits drifts the same way whatever the noise, so some runs use 32.
                wide = bind(*map(_unrounded, terms)).astype(dtype)
                result = jnp.where(self._noise.sign > 0, wide, result)
            return jax.tree.map(lambda x: self.rounded(x, x.dtype), result)
        if name == "convert_element_type" and is_half(dtype):
            is_narrowed = 0 < epsilon(eqn.invars[0].aval.dtype) < epsilon(dtype)
            return self.rounded(operands[0], dtype) if is_narrowed else bind(*operands)
        if name in _ELEMENTWISE:
            return self.rounded(bind(*map(_unrounded, operands)), dtype)
        return bind(*operands)

    def rounded(self, value: Any, dtype: Any) -> Any:
        """`value` in `dtype`, about one rounding step from where it should be."""
        if not _rounds(dtype):
            return value
        return _rounded(value, self._noise.multiplier, self._noise.sign, dtype)

    def _terms(self, eqn: Any, operands: Sequence[Any], dtype: Any) -> list[Any]:
        is_product = eqn.primitive.name in _PRODUCTS
        moved = []
        for position, operand in enumerate(operands):
            kind = eqn.invars[position].aval
            if not _rounds(kind.dtype):
                moved.append(operand)
                continue
            dims = _summed_dims(eqn, position)
            if is_half(dtype):  # Products add up in float32, so only their partial sums round.
                steps = 0.5 if is_product else 1.0
            else:
                steps = 8 + min(math.sqrt(math.prod(kind.shape[dim] for dim in dims)), 128)
            offsets = tuple(self._offsets.randrange(_TABLE_LENGTH // 2) for _ in dims)
            factors = _factors(self._noise.table, kind.shape, dims, offsets)
            terms = _moved(_unrounded(operand), factors, steps * epsilon(dtype), kind.dtype)
            moved.append(terms.astype(dtype if is_product else kind.dtype))
        return moved


def _summed_dims(eqn: Any, position: int) -> Sequence[int]:
    """The dimensions of an operand along which its elements may be added up."""
    params, name = eqn.params, eqn.primitive.name
    if name == "dot_general":
        return params["dimension_numbers"][0][position]
    if name == "conv_general_dilated":
        return params["dimension_numbers"][position][1:]
    if "axes" in params:
        return params["axes"]
    if "axis" in params:
        return (params["axis"],)
    return range(eqn.invars[position].aval.ndim)


def _factors(table: Any, shape: Sequence[int], dims: Sequence[int], offsets: Sequence[int]) -> Any:
    """Random numbers of unit size, which vary along `dims`."""
    total = None
    for dim, offset in zip(dims, offsets, strict=True):
        if offset + shape[dim] <= _TABLE_LENGTH:
            line = lax.slice(table, (offset,), (offset + shape[dim],))
        else:
            line = jnp.resize(table, (shape[dim],))
        spread = lax.broadcast_in_dim(line, shape, (dim,))
        total = spread if total is None else total + spread
    return np.float32(0) if total is None else total / math.sqrt(len(dims))


def _unrounded(value: Any) -> Any:
    return value.astype(np.float32) if is_half(jax.typeof(value).dtype) else value


@partial(jax.jit, static_argnums=3)
def _moved(value: Any, factors: Any, size: Any, dtype: Any) -> Any:
    """Small whole numbers stay. They are masks, counts and positions, which add up exactly."""
    largest = float(round(epsilon(dtype) ** (-2 / 3)))
    whole = jnp.clip(jnp.floor(value.real), -largest, largest)
    moved = value + value * (factors * size).astype(value.dtype)
    return jnp.where((value == whole) | jnp.isinf(value), value, moved)


@partial(jax.jit, static_argnums=3)
def _rounded(value: Any, multiplier: Any, sign: Any, dtype: Any) -> Any:
    # A hash of the value, since equal values round alike and a tie must stay a tie.
    bits = lax.bitcast_convert_type(value.real.astype(np.float32), np.int32)
    size = sign * (0.75 if is_half(dtype) else 2.0) * epsilon(dtype) / 2.0**31
    factors = (bits * multiplier).astype(np.float32)
    return _moved(_unrounded(value), factors, size, dtype).astype(dtype)
