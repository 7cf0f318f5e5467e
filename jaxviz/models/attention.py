"""Causal attention with rotary embeddings, computed a tile at a time as a fused kernel does it.

No matrix of scores is ever whole, tiles that the mask hides are skipped, and the backward pass
recomputes each tile. So memory and FLOPs are a kernel's, with any compiler, and it really runs.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxviz.models.activations import Activations, Axes, spec
from jaxviz.models.config import ATTENTION_TILE, Rope

_HIDDEN = -1e30  # Not infinite, so that a row with nothing visible makes no NaN.

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


def rotate(x: jax.Array, rope: Rope) -> jax.Array:
    """Rotate (batch, length, heads, head) by position."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * _frequencies(rope, half).astype("float32")
    # The attention temperature of YaRN, as `transformers` applies it.
    gain = 1 + 0.1 * math.log(rope.factor) if rope.scaling == "yarn" else 1
    sin, cos = gain * jnp.sin(angles), gain * jnp.cos(angles)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _frequencies(rope: Rope, half: int) -> np.ndarray:
    pairs = np.arange(half)
    plain = rope.theta ** (-pairs / half)

    def pair_that_makes(turns: float) -> float:
        return half * math.log(rope.trained_length / (2 * math.pi * turns), rope.theta)

    slowed = np.ones(half)
    if rope.scaling == "llama3":
        turns = rope.trained_length * plain / (2 * math.pi)
        slowed = np.interp(turns, [rope.few_turns, rope.many_turns], [1, 0])
    elif rope.scaling == "yarn":
        first = max(math.floor(pair_that_makes(rope.many_turns)), 0)
        last = min(math.ceil(pair_that_makes(rope.few_turns)), 2 * half - 1)
        slowed = np.interp(pairs, [first, last], [0, 1])
    return plain * (1 - slowed + slowed / rope.factor)


def attend(q: Array, k: Array, v: Array, window: int, activations: Activations) -> Array:
    """Attend over (batch, length, heads, head). Heads may share keys and values."""
    axes = activations.assign(heads=k.shape[2], batch=q.shape[0], length=q.shape[1])
    local = partial(_on_one_device, window=window, length_axes=axes["length"])
    shards = spec(axes["batch"], axes["length"], axes["heads"])
    return activations.on_each_device(local, shards, shards)(q, k, v)


def _on_one_device(q: Array, k: Array, v: Array, window: int, length_axes: Axes) -> Array:
    """Where the length is split, a device has its own queries and gathers all keys and values."""
    offset = jnp.int32(0)
    if length_axes:
        k, v = (lax.all_gather(x, length_axes, axis=1, tiled=True) for x in (k, v))
        offset = lax.axis_index(length_axes) * q.shape[1]
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    return _tiled(grouped, k, v, offset, window).reshape(q.shape)


def _tiles(q: Array, k: Array, window: int) -> tuple[int, Array]:
    """The side of a tile, and the first query and first key of each tile that may be visible.

    Both count from the device's first query. Every device goes through the tiles of the one that
    holds the end of the sequence, since a step waits for that one.
    """
    queries, keys = q.shape[1], k.shape[1]
    side = min(ATTENTION_TILE, queries)
    starts = []
    for row in range(0, queries, side):
        reach = keys - queries + row
        if window:
            reach = min(reach, window - 1)
        starts += [(row, row - back) for back in range(0, reach + side, side)]
    # Unless the list depends on q, JAX hoists every tile's mask out of the layers, and stores them.
    return side, lax.optimization_barrier((np.array(starts, "int32"), q))[0]


class _Tile:
    """Some queries against some keys. One that would pass an edge is moved in, and masked."""

    def __init__(
        self, q: Array, k: Array, start: Array, side: int, offset: Array, window: int
    ) -> None:
        wanted_row, wanted_column = start[0], offset + start[1]
        self.side = side
        self.row = jnp.minimum(wanted_row, q.shape[1] - side)
        self.column = jnp.clip(wanted_column, 0, k.shape[1] - side)
        rows, columns = self.row + jnp.arange(side)[:, None], self.column + jnp.arange(side)
        behind = offset + rows - columns
        is_wanted = (rows >= wanted_row) & (columns >= wanted_column)
        is_wanted &= columns < wanted_column + side
        is_visible = is_wanted & (behind >= 0) & (behind < (window or k.shape[1]))
        self.is_visible = is_visible[:, None, None]
        self.scale = 1 / math.sqrt(q.shape[-1])
        scores = _product("bqhgd,bkhd->bqhgk", self.rows(q), self.columns(k)) * self.scale
        self.scores = jnp.where(self.is_visible, scores, _HIDDEN)

    def rows(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.row, self.side, axis=1)

    def columns(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.column, self.side, axis=1)

    def with_rows(self, x: Array, new: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, new, self.row, axis=1)

    def added_to_columns(self, x: Array, more: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, self.columns(x) + more, self.column, axis=1)

    def exponentials(self, shift: Array) -> Array:
        return jnp.where(self.is_visible, jnp.exp(self.scores - shift), 0)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _tiled(q: Array, k: Array, v: Array, offset: Array, window: int) -> Array:
    """`q` is (batch, length, key-value heads, heads that share one, head)."""
    return _forward(q, k, v, offset, window)[0]


def _fused(add_tile: Any) -> Any:
    """Mark a loop's body as standing for one fused kernel."""
    # Imported here, so that the example models can be built and mapped without steps.
    from jaxviz.steps.hlo.work import FUSED_SCOPE

    return jax.named_scope(FUSED_SCOPE)(add_tile)


def _forward(q: Array, k: Array, v: Array, offset: Array, window: int) -> tuple[Array, Any]:
    side, starts = _tiles(q, k, window)

    @_fused
    def add_tile(sums: Any, start: Any) -> tuple[Any, None]:
        tile = _Tile(q, k, start, side, offset, window)
        output, total, largest = map(tile.rows, sums)
        new_largest = jnp.maximum(largest, tile.scores.max(-1, keepdims=True))
        weights, fade = tile.exponentials(new_largest), jnp.exp(largest - new_largest)
        mixed = _product("bqhgk,bkhd->bqhgd", weights.astype(v.dtype), tile.columns(v))
        new = (output * fade + mixed, total * fade + weights.sum(-1, keepdims=True), new_largest)
        return tuple(map(tile.with_rows, sums, new)), None

    zeros = jnp.zeros_like(q, jnp.float32)
    empty = (zeros, zeros[..., :1], zeros[..., :1] + _HIDDEN)
    (output, total, largest), _ = lax.scan(add_tile, empty, starts)
    # These are all that a kernel writes. Without the barrier, XLA keeps the float32 sums instead.
    written = (output / total).astype(q.dtype), largest + jnp.log(total)
    output, log_total = lax.optimization_barrier(written)
    return output, (q, k, v, offset, output, log_total)


def _backward(window: int, saved: Any, d_output: Array) -> tuple[Array | None, ...]:
    q, k, v, offset, output, log_total = saved
    side, starts = _tiles(q, k, window)
    expected = (output.astype(jnp.float32) * d_output).sum(-1, keepdims=True)

    @_fused
    def add_tile(sums: Any, start: Any) -> tuple[Any, None]:
        tile = _Tile(q, k, start, side, offset, window)
        weights, d_rows = tile.exponentials(tile.rows(log_total)), tile.rows(d_output)
        d_weights = _product("bqhgd,bkhd->bqhgk", d_rows, tile.columns(v))
        d_scores = (weights * (d_weights - tile.rows(expected)) * tile.scale).astype(q.dtype)
        d_q = _product("bqhgk,bkhd->bqhgd", d_scores, tile.columns(k))
        d_k = _product("bqhgk,bqhgd->bkhd", d_scores, tile.rows(q))
        d_v = _product("bqhgk,bqhgd->bkhd", weights.astype(v.dtype), d_rows)
        return (
            tile.with_rows(sums[0], tile.rows(sums[0]) + d_q),
            tile.added_to_columns(sums[1], d_k),
            tile.added_to_columns(sums[2], d_v),
        ), None

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (q, k, v))
    sums, _ = lax.scan(add_tile, zeros, starts)
    return (*(total.astype(q.dtype) for total in sums), None)


_tiled.defvjp(_forward, _backward)
