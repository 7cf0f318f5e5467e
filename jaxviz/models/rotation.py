"""Rotary position embeddings, and the ways in which they are stretched to longer sequences."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxviz.models.config import Rope


def rotate(x: jax.Array, rope: Rope) -> jax.Array:
    """Rotate (batch, length, heads, head) by position."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * _frequencies(rope, half).astype("float32")
    gain = 1 + 0.1 * math.log(rope.factor) if rope.scaling == "yarn" else 1
    sin, cos, a, b = gain * jnp.sin(angles), gain * jnp.cos(angles), x[..., :half], x[..., half:]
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
