"""A mixture of experts, in which each expert works only on the tokens that are routed to it."""

import math
from collections.abc import Callable, Sequence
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
    weights: Sequence[Array],
    function: Callable[[Array], Array],
    config: Config,
    capacity_factor: float,
    activations: Activations,
) -> Array:
    """Send each token of (batch, length, width) through the experts that it scores highest.

    `weights` are the gate, up and down matrices, stacked by expert. An expert has room for
    `capacity_factor` times an even share of the tokens. Those past it skip that expert.
    """
    routes = _Routes(config, x.shape, capacity_factor, activations)
    by_token, by_group = spec(routes.batch, routes.length), spec(routes.batch + routes.length)
    by_expert = (routes.mlp, routes.groups, routes.experts)
    seated = (spec(*by_expert), by_group, by_group)
    rows, tokens, shares = activations.on_each_device(routes.send, by_token, seated)(x, scores)

    # p: a device's part of the features, g: group, e: expert, s: slot, d: width, f: feature.
    def product(formula: str, rows: Array, weight: Array) -> Array:
        return activations.hold(jnp.einsum(formula, rows, weight), *by_expert)

    gate, up = (w.reshape(config.experts, config.width, len(rows), -1) for w in weights[:2])
    down = weights[2].reshape(config.experts, len(rows), -1, config.width)
    gated, raised = (
        checkpoint_name(product("pgesd,edpf->pgesf", rows, weight), "mlp") for weight in (gate, up)
    )
    rows = product("pgesf,epfd->pgesd", function(gated) * raised, down)
    return activations.on_each_device(routes.bring_back, seated, by_token)(rows, tokens, shares)


class _Routes:
    """How one device's tokens get to their experts and back."""

    def __init__(
        self, config: Config, shape: Sequence[int], capacity_factor: float, activations: Activations
    ) -> None:
        batch, length, _ = shape
        self.config = config
        self.group = _GROUP if length % _GROUP == 0 else length
        even_share = self.group * config.chosen_experts / config.experts
        self.capacity = math.ceil(min(self.group, capacity_factor * even_share))
        of_weights = activations.assign(expert=config.experts, mlp=config.expert_mlp)
        of_tokens = activations.assign(
            mlp=config.expert_mlp, batch=batch, length=length // self.group
        )
        self.experts, self.mlp = of_weights["expert"], of_weights["mlp"]
        self.batch, self.length = of_tokens["batch"], of_tokens["length"]
        self.own_length = length // activations.ways(self.length)
        self.groups = tuple(axis for axis in self.batch + self.length if axis not in self.experts)
        # Along these, devices have the same tokens, and each makes a part of their result.
        self.summed = tuple(a for a in self.experts + self.mlp if a not in self.batch + self.length)

    def send(self, x: Array, scores: Array) -> tuple[Array, Array, Array]:
        """The rows for this device's experts, and the seats that its own tokens were given."""
        scores = scores.reshape(-1, self.group, self.config.experts)
        tokens, shares = jax.vmap(partial(_seat, self.config, self.capacity))(scores)
        if self.summed:  # This sums a token's gradient once, and not once for each of its experts.
            x = lax.pcast(x, self.summed, to="varying")
        rows = jax.vmap(_pick)(x.reshape(-1, self.group, self.config.width), tokens)
        for axis in self.experts:
            rows = _own(rows, axis) if axis in self.summed else _exchange(rows, axis, 1, 0)
        return rows[None], tokens, shares

    def bring_back(self, rows: Array, tokens: Array, shares: Array) -> Array:
        rows = rows[0]
        for axis in reversed(self.experts):
            rows = _among_zeros(rows, axis) if axis in self.summed else _exchange(rows, axis, 0, 1)
        rows = checkpoint_name(rows, "mlp") * shares[..., None].astype(rows.dtype)
        mixed = jax.vmap(partial(_add_up, self.group))(tokens, rows)
        return lax.psum(mixed.reshape(-1, self.own_length, self.config.width), self.summed)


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


def _add_up(group: int, tokens: Array, rows: Array) -> Array:
    return jnp.zeros((group, rows.shape[-1]), rows.dtype).at[tokens].add(rows, mode="drop")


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
