"""A Llama training step as large jobs write it: stacked layers, scan, remat and AdamW."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec

from jaxviz.models.transformer import CONFIGS, Config, Transformer

_MODELS = [name for name, config in CONFIGS.items() if not config.positions]
_ADAMW = optax.adamw(1e-3)


def init(name: str, key: jax.Array) -> dict[str, Any]:
    """Float32 parameters and AdamW moments. Each weight of the layers is one stacked array."""
    config = replace(_config(name), dtype="float32")

    def one_layer_model(key: jax.Array) -> dict[Any, Any]:
        return nnx.to_pure_dict(nnx.state(Transformer(replace(config, layers=1), nnx.Rngs(key))))

    stacked = jax.vmap(one_layer_model)(jax.random.split(key, config.layers))
    params = {**one_layer_model(key), "layers": stacked["layers"][0]}
    return {"params": params, "opt": _ADAMW.init(params)}


def abstract_state(name: str) -> dict[str, Any]:
    """The shapes of `init`, which take no memory."""
    return jax.eval_shape(lambda: init(name, jax.random.key(0)))


def make_step(name: str, activations: PartitionSpec | None = None) -> Callable[..., Any]:
    """`step(state, batch) -> (state, loss)` for a batch of token ids, (sequences, length).

    `activations` is the spec to which the (sequences, length, width) values between layers are
    held. Without it they are the compiler's to place.
    """
    config = _config(name)
    model = nnx.eval_shape(lambda: Transformer(replace(config, layers=1), nnx.Rngs(0)))

    def held(x: jax.Array) -> jax.Array:
        return x if activations is None else jax.lax.with_sharding_constraint(x, activations)

    def loaded(module: Any, params: Any) -> Any:
        weights = jax.tree.map(lambda weight: weight.astype(config.dtype), params)
        return nnx.merge(nnx.graphdef(module), weights)

    @jax.checkpoint
    def layer(x: jax.Array, params: Any) -> tuple[jax.Array, None]:
        block = loaded(model.layers[0], params)
        x = held(x + block.attn(held(block.attn_norm(x))))
        return held(x + block.mlp(held(block.mlp_norm(x)))), None

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        # As a product, the lookup is partitioned like any other weight.
        table = params["tokens"]["embedding"].astype(config.dtype)
        x = held(jax.nn.one_hot(batch, config.vocabulary, dtype=config.dtype) @ table)
        x, _ = jax.lax.scan(layer, x, params["layers"])
        x = held(loaded(model.norm, params["norm"])(x))
        logits = loaded(model.head, params["head"])(x).astype(jnp.float32)
        following = jax.nn.one_hot(jnp.roll(batch, -1, axis=1), config.vocabulary)
        return optax.softmax_cross_entropy(logits, following)[:, :-1].mean()

    def step(state: dict[str, Any], batch: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(state["params"], batch)
        updates, opt = _ADAMW.update(gradients, state["opt"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss

    return step


def _config(name: str) -> Config:
    if name not in _MODELS:
        raise ValueError(f"There is no step for {name!r}. Choose from {', '.join(_MODELS)}.")
    return CONFIGS[name]
