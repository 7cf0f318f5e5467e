"""Small models as their users write them. Each maps a batch to the logits of four classes.

`dtype` is what they compute in, and `axis` is the mesh axis for batch statistics in a shard_map.
"""

from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WIDTH, CLASSES, EXPERTS, VOCABULARY = 16, 4, 4, 32


def inputs(family, generator, batch):
    if family == "transformer":
        return generator.integers(VOCABULARY, size=(batch, 8), dtype="int32")
    shape = (6, 6, 2) if family == "cnn" else (WIDTH,)
    return generator.normal(size=(batch, *shape)).astype(np.float32)


def routed(x, scores, up, down):
    """Each row through its two best experts."""
    gates, chosen = jax.lax.top_k(jax.nn.softmax(scores.astype(jnp.float32)), 2)
    hidden = jax.nn.gelu(jnp.einsum("bd,edf->bef", x, up.astype(x.dtype)))
    outputs = jnp.einsum("bef,efd->bed", hidden, down.astype(x.dtype))
    picked = jnp.take_along_axis(outputs, chosen[..., None], axis=1)
    return x + (picked * gates[..., None].astype(x.dtype)).sum(1)


class Linen(nn.Module):
    dtype: Any
    axis: str | None = None


class LinenMlp(Linen):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(WIDTH, dtype=self.dtype)(x)
        x = nn.BatchNorm(use_running_average=False, dtype=self.dtype, axis_name=self.axis)(x)
        return nn.Dense(CLASSES, dtype=self.dtype)(nn.relu(x))


class LinenCnn(Linen):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(8, (3, 3), dtype=self.dtype)(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(CLASSES, dtype=self.dtype)(x.reshape(len(x), -1))


class LinenBlock(Linen):
    @nn.compact
    def __call__(self, x, _):
        attention = nn.MultiHeadDotProductAttention(num_heads=2, dtype=self.dtype)
        mask = nn.make_causal_mask(x[..., 0])
        return x + attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask), None


class LinenTransformer(Linen):
    @nn.compact
    def __call__(self, tokens):
        layers = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        x, _ = layers(self.dtype)(nn.Embed(VOCABULARY, WIDTH, dtype=self.dtype)(tokens), None)
        return nn.Dense(CLASSES, dtype=self.dtype)(x.mean(1))


class LinenMoe(Linen):
    @nn.compact
    def __call__(self, x):
        init, shape = nn.initializers.normal(0.3), (EXPERTS, WIDTH, WIDTH)
        x = x.astype(self.dtype)
        scores = nn.Dense(EXPERTS, dtype=self.dtype)(x)
        x = routed(x, scores, self.param("up", init, shape), self.param("down", init, shape))
        return nn.Dense(CLASSES, dtype=self.dtype)(x)


class NnxMlp(nnx.Module):
    def __init__(self, dtype, axis, rngs):
        self.hidden = nnx.Linear(WIDTH, WIDTH, dtype=dtype, rngs=rngs)
        self.dropout, self.axis = nnx.Dropout(0.1, rngs=rngs), axis
        self.head = nnx.Linear(WIDTH, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        key = self.dropout.rngs()
        if self.axis:
            key = jax.random.fold_in(key, jax.lax.axis_index(self.axis))
        return self.head(self.dropout(nnx.relu(self.hidden(x)), rngs=key))


class NnxCnn(nnx.Module):
    def __init__(self, dtype, axis, rngs):
        self.conv = nnx.Conv(2, 8, (3, 3), dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(8, dtype=dtype, axis_name=axis, rngs=rngs)
        self.head = nnx.Linear(8, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.norm(self.conv(x))).mean((1, 2)))


class NnxTransformer(nnx.Module):
    def __init__(self, dtype, axis, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, dtype=dtype, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.head((x + self.attention(self.norm(x)))[:, -1])


class NnxMoe(nnx.Module):
    def __init__(self, dtype, axis, rngs):
        self.dtype = dtype
        self.router = nnx.Linear(WIDTH, EXPERTS, dtype=dtype, rngs=rngs)
        self.up = nnx.Param(0.3 * rngs.normal((EXPERTS, WIDTH, WIDTH)))
        self.down = nnx.Param(0.3 * rngs.normal((EXPERTS, WIDTH, WIDTH)))
        self.head = nnx.Linear(WIDTH, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        x = x.astype(self.dtype)
        return self.head(routed(x, self.router(x), self.up[...], self.down[...]))


# Equinox models take one example, and their step casts them.
def equinox_mlp(key):
    return eqx.nn.MLP(WIDTH, CLASSES, WIDTH, depth=2, activation=jax.nn.silu, key=key)


class EquinoxCnn(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.GroupNorm
    head: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.conv = eqx.nn.Conv2d(2, 8, 3, key=first)
        self.norm = eqx.nn.GroupNorm(2, 8)
        self.head = eqx.nn.Linear(8, CLASSES, key=second)

    def __call__(self, image):
        x = self.norm(self.conv(image.transpose(2, 0, 1)))
        return self.head(jax.nn.relu(x).max((1, 2)))


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, key=keys[1])
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[2])

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        return self.head((x + eqx.filter_checkpoint(self.attention)(x, x, x)).mean(0))


class EquinoxMoe(eqx.Module):
    router: eqx.nn.Linear
    up: jax.Array
    down: jax.Array
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.router = eqx.nn.Linear(WIDTH, EXPERTS, key=keys[0])
        self.up, self.down = 0.3 * jax.random.normal(keys[1], (2, EXPERTS, WIDTH, WIDTH))
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[2])

    def __call__(self, x):
        return self.head(routed(x[None], self.router(x)[None], self.up, self.down)[0])


FAMILIES = ("mlp", "cnn", "transformer", "moe")
LINEN = dict(zip(FAMILIES, (LinenMlp, LinenCnn, LinenTransformer, LinenMoe), strict=True))
NNX = dict(zip(FAMILIES, (NnxMlp, NnxCnn, NnxTransformer, NnxMoe), strict=True))
EQUINOX = dict(
    zip(FAMILIES, (equinox_mlp, EquinoxCnn, EquinoxTransformer, EquinoxMoe), strict=True)
)
