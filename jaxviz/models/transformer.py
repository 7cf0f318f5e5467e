"""One decoder-only transformer, with the options that tell the common families apart."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxviz.models import attention, experts, rotation
from jaxviz.models.activations import UNCONSTRAINED, Activations
from jaxviz.models.config import Config, Kind

_INIT = nnx.initializers.normal(0.02)
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
}


def _linear(config: Config, inputs: int, outputs: int, part: str, rngs: nnx.Rngs) -> nnx.Linear:
    options: dict[str, Any] = {"param_dtype": config.dtype, "kernel_init": _INIT, "rngs": rngs}
    return nnx.Linear(inputs, outputs, use_bias=part in config.biases, **options)


def _embed(config: Config, entries: int, rngs: nnx.Rngs) -> nnx.Embed:
    dtype = jnp.dtype(config.dtype)
    return nnx.Embed(entries, config.width, param_dtype=dtype, embedding_init=_INIT, rngs=rngs)


def _norm(config: Config, features: int, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    norm = nnx.LayerNorm if config.positions else nnx.RMSNorm
    return norm(features, epsilon=config.epsilon, param_dtype=jnp.dtype(config.dtype), rngs=rngs)


def _project(
    x: Array, layers: list[nnx.Linear], name: str, activations: Activations
) -> list[Array]:
    """Apply each layer to the same (batch, length, width), with its features split by `name`."""
    features = math.gcd(*(layer.out_features for layer in layers))
    axes = activations.assign(**{name: features}, batch=x.shape[0], length=x.shape[1])
    x, ways = activations.between_layers(x), activations.ways(axes[name])
    if ways == 1:
        return [activations.hold(layer(x), axes["batch"], axes["length"]) for layer in layers]
    # With a copy of x for each part of the features, a device adds up the layers' gradients before
    # it sends them. Otherwise each layer has an all-reduce, unless the compiler merges those.
    x = activations.hold(x, axes["batch"], axes["length"])
    copies = jnp.broadcast_to(x, (ways, *x.shape))
    copies = activations.hold(copies, axes[name], axes["batch"], axes["length"])
    results = []
    for layer in layers:
        parts = layer.kernel[...].reshape(layer.in_features, ways, -1)
        result = jnp.einsum("pbtd,dpf->btpf", copies, parts).reshape(*x.shape[:2], -1)
        if layer.bias is not None:
            result += layer.bias[...]
        results.append(activations.hold(result, axes["batch"], axes["length"], axes[name]))
    return results


class Attention(nnx.Module):
    def __init__(self, config: Config, window: int, rngs: nnx.Rngs) -> None:
        self.config, self.window = config, window
        self.q = _linear(config, config.width, config.heads * config.head, "qkv", rngs)
        self.k = _linear(config, config.width, config.kv_heads * config.head, "qkv", rngs)
        self.v = _linear(config, config.width, config.kv_heads * config.head, "qkv", rngs)
        self.o = _linear(config, config.heads * config.head, config.width, "o", rngs)
        if config.has_qk_norm:
            self.q_norm = _norm(config, config.head, rngs)
            self.k_norm = _norm(config, config.head, rngs)

    def __call__(self, x: Array, activations: Activations) -> Array:
        config = self.config
        # With fewer key-value heads than devices to split them over, each is held several times.
        ways = activations.ways(activations.assign(heads=config.heads)["heads"])

        def heads(flat: Array) -> Array:
            apart = checkpoint_name(flat, "qkv").reshape(*x.shape[:2], -1, config.head)
            copies = ways // math.gcd(ways, apart.shape[2])
            return activations.split_by("heads", jnp.repeat(apart, copies, axis=2))

        q, k, v = map(heads, _project(x, [self.q, self.k, self.v], "heads", activations))
        if config.has_qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if not config.positions:
            q, k = rotation.rotate(q, config.rope), rotation.rotate(k, config.rope)
        mixed = attention.attend(q, k, v, self.window, activations)
        mixed = activations.split_by("heads", mixed.reshape(*x.shape[:2], -1))
        return checkpoint_name(activations.between_layers(self.o(mixed)), "o")


class FeedForward(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        widening = partial(_linear, config, config.width, config.mlp, "mlp", rngs)
        self.config = config
        self.gate = None if config.positions else widening()
        self.up = widening()
        self.down = _linear(config, config.mlp, config.width, "mlp", rngs)

    def __call__(self, x: Array, activations: Activations) -> Array:
        layers = [self.up] if self.gate is None else [self.up, self.gate]
        up, *gate = (checkpoint_name(y, "mlp") for y in _project(x, layers, "mlp", activations))
        function = _FUNCTIONS[self.config.activation]
        return self.down(function(*gate) * up if gate else function(up))


class Experts(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def stack(*shape: int) -> nnx.Param:
            return nnx.Param(_INIT(rngs.params(), (config.experts, *shape), config.dtype))

        self.config = config
        self.router = _linear(config, config.width, config.experts, "router", rngs)
        self.gate = stack(config.width, config.expert_mlp)
        self.up = stack(config.width, config.expert_mlp)
        self.down = stack(config.expert_mlp, config.width)

    def __call__(self, x: Array, activations: Activations, capacity_factor: float) -> Array:
        x = activations.between_layers(x)
        scores = activations.between_layers(self.router(x))
        weights = (self.gate[...], self.up[...], self.down[...])
        function = _FUNCTIONS[self.config.activation]
        return experts.mix(x, scores, weights, function, self.config, capacity_factor, activations)


class Block(nnx.Module):
    def __init__(self, config: Config, kind: Kind, rngs: nnx.Rngs) -> None:
        self.attn_norm = _norm(config, config.width, rngs)
        self.attn = Attention(config, kind.window, rngs)
        self.mlp_norm = _norm(config, config.width, rngs)
        self.mlp = Experts(config, rngs) if kind.is_sparse else FeedForward(config, rngs)

    def __call__(
        self, x: Array, activations: Activations = UNCONSTRAINED, capacity_factor: float = math.inf
    ) -> Array:
        with jax.named_scope("attn"):
            x = activations.between_layers(x + self.attn(self.attn_norm(x), activations))
        with jax.named_scope("mlp"):
            if isinstance(self.mlp, Experts):
                change = self.mlp(self.mlp_norm(x), activations, capacity_factor)
            else:
                change = self.mlp(self.mlp_norm(x), activations)
            return activations.between_layers(x + change)


class Transformer(nnx.Module):
    """Maps tokens of shape (batch, time) to logits over the vocabulary."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.tokens = _embed(config, config.vocabulary, rngs)
        self.positions = _embed(config, config.positions, rngs) if config.positions else None
        self.layers = nnx.List([Block(config, kind, rngs) for kind in config.kinds])
        self.norm = _norm(config, config.width, rngs)
        sizes = (config.width, config.vocabulary)
        self.head = None if config.is_tied else _linear(config, *sizes, "head", rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens, UNCONSTRAINED)
        for layer in self.layers:
            x = layer(x)
        return self.logits(x, UNCONSTRAINED)

    @jax.named_scope("embed")
    def embed(self, tokens: Array, activations: Activations) -> Array:
        # A device looks tokens up in its part of the vocabulary, and the parts are summed.
        vocabulary = self.tokens.num_embeddings
        rows = activations.assign(vocab=vocabulary)["vocab"]
        table = activations.gathered(self.tokens.embedding[...], rows)
        x = table[activations.ready_for("vocab", vocabulary, tokens)]
        x = activations.ready_for("vocab", vocabulary, x)
        if self.positions is not None:
            x += activations.gathered(self.positions.embedding[...], ())[: tokens.shape[1]]
        return activations.between_layers(x)

    @jax.named_scope("head")
    def logits(self, x: Array, activations: Activations) -> Array:
        x = activations.between_layers(self.norm(x))
        x = activations.ready_for("vocab", self.tokens.num_embeddings, x)
        logits = self.tokens.attend(x) if self.head is None else self.head(x)
        return activations.split_by("vocab", logits)


def abstract_block(config: Config, kind: Kind) -> Block:
    return nnx.eval_shape(lambda: Block(config, kind, nnx.Rngs(0)))


def abstract(config: Config) -> Transformer:
    """A model that holds only shapes. It copies its blocks, since tracing 126 takes a minute."""
    model = nnx.eval_shape(lambda: Transformer(replace(config, layers=0), nnx.Rngs(0)))
    blocks = {kind: abstract_block(config, kind) for kind in set(config.kinds)}
    model.layers = nnx.List([nnx.clone(blocks[kind]) for kind in config.kinds])
    return model
