"""The built-in networks, in Flax NNX: one transformer, and two small image classifiers.

The transformer is decoder-only, dense or with experts. Its `Config` tells the families apart.
Its outermost scopes name its parts, of which figures and findings speak in place of these lines.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxviz.models import attention
from jaxviz.models.activations import UNCONSTRAINED, Activations, spec
from jaxviz.models.config import Config, Kind

# Tokens compete for an expert within groups of this many. A group never depends on the mesh, so
# every plan computes the same loss.
_GROUP = 512
_INIT = nnx.initializers.normal(0.02)
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
}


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

    @jax.named_scope("embedding")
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

    @jax.named_scope("logits")
    def logits(self, x: Array, activations: Activations) -> Array:
        x = activations.between_layers(self.norm(x))
        x = activations.ready_for("vocab", self.tokens.num_embeddings, x)
        logits = self.tokens.attend(x) if self.head is None else self.head(x)
        return activations.split_by("vocab", logits)


def abstract_block(config: Config, kind: Kind) -> "Block":
    return nnx.eval_shape(lambda: Block(config, kind, nnx.Rngs(0)))


def abstract(config: Config) -> Transformer:
    """A model that holds only shapes. It copies its blocks, since tracing 126 takes a minute."""
    model = nnx.eval_shape(lambda: Transformer(replace(config, layers=0), nnx.Rngs(0)))
    blocks = {kind: abstract_block(config, kind) for kind in set(config.kinds)}
    model.layers = nnx.List([nnx.clone(blocks[kind]) for kind in config.kinds])
    return model


class Block(nnx.Module):
    def __init__(self, config: Config, kind: Kind, rngs: nnx.Rngs) -> None:
        self.attn_norm = _norm(config, config.width, rngs)
        self.attn = Attention(config, kind.window, rngs)
        self.mlp_norm = _norm(config, config.width, rngs)
        self.mlp = Experts(config, rngs) if kind.is_sparse else FeedForward(config, rngs)

    def __call__(
        self, x: Array, activations: Activations = UNCONSTRAINED, capacity_factor: float = math.inf
    ) -> Array:
        with jax.named_scope("attention"):
            change = self.attn(self.attn_norm(x), activations)
        x = _add_to_residual(x, change, activations)
        with jax.named_scope("experts" if isinstance(self.mlp, Experts) else "MLP"):
            if isinstance(self.mlp, Experts):
                change = self.mlp(self.mlp_norm(x), activations, capacity_factor)
            else:
                change = self.mlp(self.mlp_norm(x), activations)
        return _add_to_residual(x, change, activations)


@jax.named_scope("residual stream")  # The saved input of every layer is made here.
def _add_to_residual(x: Array, change: Array, activations: Activations) -> Array:
    return activations.between_layers(x + change)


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
            q, k = attention.rotate(q, config.rope), attention.rotate(k, config.rope)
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
        return _mix_experts(x, scores, weights, function, self.config, capacity_factor, activations)


def _mix_experts(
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


class MLP(nnx.Module):
    """Maps (batch, 784) to ten logits."""

    def __init__(self, rngs: nnx.Rngs, width: int = 256, depth: int = 3) -> None:
        self.input = nnx.Linear(784, width, rngs=rngs)
        self.hidden = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(depth)])
        self.output = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for layer in (self.input, *self.hidden):
            x = nnx.relu(layer(x))
        return self.output(x)


class CNN(nnx.Module):
    """Maps (batch, 28, 28, 1) to ten logits."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.dense = nnx.Linear(7 * 7 * 64, 128, rngs=rngs)
        self.output = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for conv in (self.conv1, self.conv2):
            x = nnx.avg_pool(nnx.relu(conv(x)), (2, 2), strides=(2, 2))
        return self.output(nnx.relu(self.dense(x.reshape(len(x), -1))))
