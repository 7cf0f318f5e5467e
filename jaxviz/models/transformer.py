"""One decoder-only transformer with the options that tell GPT-2, Llama and Mixtral apart."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


@dataclass(frozen=True)
class Config:
    """A model's sizes.

    Setting `positions` makes it a GPT-2: learned positions, biases, LayerNorm, GELU, a tied head.
    """

    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    positions: int = 0
    experts: int = 0
    dtype: str = "bfloat16"

    @property
    def head(self) -> int:
        return self.width // self.heads


CONFIGS = {
    "transformer": Config(128, 512, 4, 8, 4, 512, dtype="float32"),
    "gpt-2": Config(768, 3072, 12, 12, 12, 50257, positions=1024, dtype="float32"),
    "llama-3-8b": Config(4096, 14336, 32, 32, 8, 128256),
    "llama-3-70b": Config(8192, 28672, 80, 64, 8, 128256),
    "llama-3-405b": Config(16384, 53248, 126, 128, 8, 128256),
    "mixtral-8x7b": Config(4096, 14336, 32, 32, 8, 32000, experts=8),
}

_INIT = nnx.initializers.normal(0.02)


def _linear(config: Config, inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    options: dict[str, Any] = {"param_dtype": config.dtype, "kernel_init": _INIT, "rngs": rngs}
    return nnx.Linear(inputs, outputs, use_bias=bool(config.positions), **options)


def _embed(config: Config, entries: int, rngs: nnx.Rngs) -> nnx.Embed:
    dtype = jnp.dtype(config.dtype)
    return nnx.Embed(entries, config.width, param_dtype=dtype, embedding_init=_INIT, rngs=rngs)


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    norm = nnx.LayerNorm if config.positions else nnx.RMSNorm
    return norm(config.width, param_dtype=jnp.dtype(config.dtype), rngs=rngs)


def _rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of (batch, time, heads, head)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000 ** (-jnp.arange(half) / half)
    sin, cos, a, b = jnp.sin(angles), jnp.cos(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.q = _linear(config, config.width, config.width, rngs)
        self.k = _linear(config, config.width, config.kv_heads * config.head, rngs)
        self.v = _linear(config, config.width, config.kv_heads * config.head, rngs)
        self.o = _linear(config, config.width, config.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (*x.shape[:2], -1, self.config.head)
        q, k, v = (project(x).reshape(shape) for project in (self.q, self.k, self.v))
        if not self.config.positions:
            q, k = _rotate(q), _rotate(k)
        return self.o(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.gate = None if config.positions else _linear(config, config.width, config.mlp, rngs)
        self.up = _linear(config, config.width, config.mlp, rngs)
        self.down = _linear(config, config.mlp, config.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        up = self.up(x)
        return self.down(nnx.gelu(up) if self.gate is None else nnx.silu(self.gate(x)) * up)


class Experts(nnx.Module):
    """Top-two routing over stacked experts. For brevity, every expert sees every token."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def stack(*shape: int) -> nnx.Param:
            return nnx.Param(_INIT(rngs.params(), (config.experts, *shape), config.dtype))

        self.router = _linear(config, config.width, config.experts, rngs)
        self.gate = stack(config.width, config.mlp)
        self.up = stack(config.width, config.mlp)
        self.down = stack(config.mlp, config.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = self.router(x)
        weights = jax.nn.softmax(logits, where=logits >= jax.lax.top_k(logits, 2)[0][..., 1:])
        gate, up = (jnp.einsum("btd,edf->btef", x, w[...]) for w in (self.gate, self.up))
        return jnp.einsum("btef,efd,bte->btd", nnx.silu(gate) * up, self.down[...], weights)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attn_norm = _norm(config, rngs)
        self.attn = Attention(config, rngs)
        self.mlp_norm = _norm(config, rngs)
        self.mlp = Experts(config, rngs) if config.experts else FeedForward(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nnx.Module):
    """Maps tokens of shape (batch, time) to logits over the vocabulary."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.tokens = _embed(config, config.vocabulary, rngs)
        self.positions = _embed(config, config.positions, rngs) if config.positions else None
        self.layers = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = _norm(config, rngs)
        self.head = (
            None if config.positions else _linear(config, config.width, config.vocabulary, rngs)
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens)
        if self.positions is not None:
            x = x + self.positions(jnp.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        return self.tokens.attend(x) if self.head is None else self.head(x)


def abstract(config: Config) -> Transformer:
    """A model that holds only shapes. It copies one block, since tracing 126 takes a minute."""
    model = nnx.eval_shape(lambda: Transformer(replace(config, layers=1), nnx.Rngs(0)))
    model.layers = nnx.List([nnx.clone(model.layers[0]) for _ in range(config.layers)])
    return model
