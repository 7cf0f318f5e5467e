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

_ADAMW = optax.adamw(1e-3)


def init(name: str, key: jax.Array) -> dict[str, Any]:
    """Create float32 parameters and AdamW moments.

    Args:
        name: "transformer" (tiny), "llama-3-8b", "llama-3-70b", "llama-3-405b" or "mixtral-8x7b".
        key: A random key.

    Returns:
        `{"params": ..., "opt": ...}`. The layers are stacked: dimension 0 of a weight is the layer.

    Example:
        >>> from jaxviz.workshop.training import init
        >>> init("transformer", jax.random.key(0))["params"]["layers"]["mlp"]["up"]["kernel"].shape
        (4, 128, 512)
    """
    config = replace(_config(name), dtype="float32")

    def one_layer_model(key: jax.Array) -> dict[Any, Any]:
        return nnx.to_pure_dict(nnx.state(Transformer(replace(config, layers=1), nnx.Rngs(key))))

    stacked = jax.vmap(one_layer_model)(jax.random.split(key, config.layers))
    params = {**one_layer_model(key), "layers": stacked["layers"][0]}
    return {"params": params, "opt": _ADAMW.init(params)}


def abstract_state(name: str) -> dict[str, Any]:
    """Describe the state that `init` would create, without taking any memory.

    Args:
        name: A model's name, as for `init`.

    Returns:
        The same tree, of `jax.ShapeDtypeStruct`.

    Example:
        >>> from jaxviz.workshop.training import abstract_state
        >>> abstract_state("llama-3-8b")["params"]["head"]["kernel"].shape
        (4096, 128256)
    """
    return jax.eval_shape(lambda: init(name, jax.random.key(0)))


def make_step(name: str, activations: PartitionSpec | None = None) -> Callable[..., Any]:
    """Build a training step for the state that `init` creates.

    Args:
        name: A model's name, as for `init`.
        activations: The spec that the (sequences, length, width) values between layers are
            constrained to. With None, the compiler chooses.

    Returns:
        `step(state, batch) -> (state, loss)`, for token ids of shape (sequences, length).

    Example:
        >>> from jaxviz.workshop.training import abstract_state, make_step
        >>> step, batch = make_step("transformer"), np.zeros((2, 8), "int32")
        >>> state, loss = jax.eval_shape(step, abstract_state("transformer"), batch)
        >>> loss.shape
        ()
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
        # Written as a matmul, the lookup is sharded like any other layer.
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
    models = [model for model, config in CONFIGS.items() if not config.positions]
    if name not in models:
        raise ValueError(f"There is no step for {name!r}. Choose from {', '.join(models)}.")
    return CONFIGS[name]
