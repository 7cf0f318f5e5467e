"""A mixture of experts, in which each expert works only on the tokens that are routed to it."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxviz.models.activations import Activations, spec
from jaxviz.models.config import Config

# Tokens compete for an expert within groups of this many. A group never depends on the mesh, so
# every plan computes the same loss.
_GROUP = 512


def mix(
    x: Array,
    scores: Array,
    weights: tuple[Array, Array, Array],
    function: Callable[[Array], Array],
    config: Config,
    capacity_factor: float,
    activations: Activations,
) -> Array:
    """Send each token of (batch, length, width) through the experts that it scores highest.

    `weights` are the gate, up and down matrices, stacked by expert. An expert has room for
    `capacity_factor` times an even share of the tokens. Those past it skip that expert.
    """
    batch, length, _ = x.shape
    group = _GROUP if length % _GROUP == 0 else length
    even_share = group * config.chosen_experts / config.experts
    of_weights = activations.assign(expert=config.experts, mlp=config.expert_mlp)
    of_tokens = activations.assign(mlp=config.expert_mlp, batch=batch, length=length // group)
    experts, mlp = of_weights["expert"], of_weights["mlp"]
    token_axes = of_tokens["batch"] + of_tokens["length"]
    summed = tuple(axis for axis in experts + mlp if axis not in token_axes)
    seat = partial(_seat, config, math.ceil(min(group, capacity_factor * even_share)))

    def on_one_device(x: Array, scores: Array, gate: Array, up: Array, down: Array) -> Array:
        # Along `summed`, devices have the same tokens and each makes a part of their result.
        # Saying so here sums the gradient of each token once, and not once for each expert.
        if summed:
            x, scores = lax.pcast((x, scores), summed, to="varying")
        grouped = x.reshape(-1, group, config.width)
        tokens, shares = jax.vmap(seat)(scores.reshape(-1, group, config.experts))
        rows = jax.vmap(_pick)(grouped, tokens)
        for axis in experts:
            rows = _own(rows, axis) if axis in summed else _exchange(rows, axis, 1, 0)
        gated = checkpoint_name(jnp.einsum("gecd,edf->gecf", rows, gate), "mlp")
        raised = checkpoint_name(jnp.einsum("gecd,edf->gecf", rows, up), "mlp")
        rows = jnp.einsum("gecf,efd->gecd", function(gated) * raised, down)
        for axis in reversed(experts):
            rows = _among_zeros(rows, axis) if axis in summed else _exchange(rows, axis, 0, 1)
        rows = checkpoint_name(rows, "mlp") * shares[..., None].astype(rows.dtype)
        return lax.psum(jax.vmap(_add_up)(grouped, tokens, rows).reshape(x.shape), summed)

    if not activations.rules:
        return on_one_device(x, scores, *weights)
    by_token, widening = spec(of_tokens["batch"], of_tokens["length"]), spec(experts, (), mlp)
    in_specs = (by_token, by_token, widening, widening, spec(experts, mlp))
    return jax.shard_map(on_one_device, in_specs=in_specs, out_specs=by_token)(x, scores, *weights)


def _seat(config: Config, capacity: int, scores: Array) -> tuple[Array, Array]:
    """For one group, the token in each slot of each expert, and how much the expert counts for it.

    First choices are seated before second ones. An empty slot holds a token that does not exist.
    """
    shares, choices = lax.top_k(jax.nn.softmax(scores.astype(jnp.float32)), config.chosen_experts)
    if config.normalizes_routing:
        shares /= shares.sum(-1, keepdims=True)
    wanted = choices.T.ravel()
    queue = jnp.argsort(wanted, stable=True)
    starts = jnp.searchsorted(wanted[queue], jnp.arange(config.experts + 1), method="compare_all")
    places = starts[:-1, None] + jnp.arange(capacity)
    seated = queue[jnp.minimum(places, len(queue) - 1)]
    tokens = jnp.where(places < starts[1:, None], seated % len(scores), len(scores))
    return tokens, shares.T.ravel()[seated]


def _pick(group: Array, tokens: Array) -> Array:
    return group.at[tokens].get(mode="fill", fill_value=0)


def _add_up(group: Array, tokens: Array, rows: Array) -> Array:
    return jnp.zeros_like(group).at[tokens].add(rows, mode="drop")


def _exchange(rows: Array, axis: str, split: int, joined: int) -> Array:
    return lax.all_to_all(rows, axis, split, joined, tiled=True)


def _own(rows: Array, axis: str) -> Array:
    """Of (groups, experts, slots, width), the experts that this device has along `axis`."""
    number = rows.shape[1] // lax.axis_size(axis)
    return lax.dynamic_slice_in_dim(rows, lax.axis_index(axis) * number, number, axis=1)


def _among_zeros(rows: Array, axis: str) -> Array:
    """The reverse of `_own`, with zeros for the other devices' experts."""
    is_own = jnp.arange(lax.axis_size(axis)) == lax.axis_index(axis)
    spread = jnp.where(is_own[:, None, None, None], rows[:, None], 0)
    return spread.reshape(len(rows), -1, *rows.shape[2:])
