"""Varied steps for one GPU, written as users write them, to hold dry runs against real runs.

Each function returns a jitted step and a function that makes its arguments. A step that donates
its first argument returns that argument's next value first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen
from jax import lax

import jaxviz as jv

Case = tuple[Any, Callable[[], tuple[Any, ...]]]


def _normal(seed: int, *shape: int, dtype: str = "float32", scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def _integers(below: int, *shape: int) -> jax.Array:
    return jax.random.randint(jax.random.key(0), shape, 0, below)


def _trained(
    loss: Callable[..., Any], weights: Callable[[], Any], batch: Callable[[], Any]
) -> Case:
    optimizer = optax.adamw(1e-4)

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(state["params"], batch)
        updates, moments = optimizer.update(gradients, state["opt"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": moments}, value

    def arguments() -> tuple[Any, ...]:
        params = weights()
        return {"params": params, "opt": optimizer.init(params)}, batch()

    return step, arguments


def matmul() -> Case:
    def arguments() -> tuple[Any, ...]:
        return tuple(_normal(seed, 8192, 8192, dtype="bfloat16") for seed in (0, 1))

    return jax.jit(lambda x, y: x @ y), arguments


def mlp_float32() -> Case:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        for weight in weights:
            x = jax.nn.gelu(x @ weight)
        return (x**2).mean()

    def weights() -> Any:
        return [_normal(seed, 4096, 4096, scale=0.02) for seed in range(6)]

    return _trained(loss, weights, lambda: _normal(9, 16384, 4096))


def _transformer(attention: Any, remat: bool, layers: int, batch: int, length: int) -> Case:
    width, hidden, vocabulary = 2048, 8192, 32000

    def norm(x: jax.Array) -> jax.Array:
        mean_square = jnp.square(x.astype("float32")).mean(-1, keepdims=True)
        return (x * lax.rsqrt(mean_square + 1e-6)).astype(x.dtype)

    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        w = jax.tree.map(lambda weight: weight.astype("bfloat16"), weights)
        q, k, v = ((norm(x) @ w[name]).reshape(batch, length, -1, 128) for name in "qkv")
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=attention)
        x += mixed.reshape(x.shape) @ w["o"]
        h = norm(x)
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        table = weights["embedding"].astype("bfloat16")
        x, _ = lax.scan(jax.checkpoint(layer) if remat else layer, table[tokens], weights["layers"])
        logits = (norm(x) @ table.T).astype("float32")
        targets = jnp.roll(tokens, -1, axis=1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    def weights() -> Any:
        shapes = dict.fromkeys("qkvo", (width, width))
        shapes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        stacks = {
            name: _normal(seed, layers, *shape, scale=0.02)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        return {"embedding": _normal(9, vocabulary, width, scale=0.02), "layers": stacks}

    return _trained(loss, weights, lambda: _integers(vocabulary, batch, length))


def transformer_cudnn() -> Case:
    return _transformer("cudnn", remat=True, layers=16, batch=8, length=4096)


def transformer_unfused() -> Case:
    return _transformer("xla", remat=False, layers=8, batch=4, length=2048)


def built_in_gpt2() -> Case:
    step = jv.training_step("gpt-2", batch=32)

    def arguments() -> tuple[Any, ...]:
        return step.init(jax.random.key(0)), _integers(50257, 32, 1024)

    return jax.jit(step.fn, donate_argnums=0), arguments


def convnet() -> Case:
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            for channels in (64, 128, 256):
                x = linen.Conv(channels, (3, 3), strides=2, dtype=jnp.bfloat16)(x)
                h = linen.relu(linen.LayerNorm(dtype=jnp.bfloat16)(x))
                x += linen.Conv(channels, (3, 3), dtype=jnp.bfloat16)(h)
            return linen.Dense(1000)(x.mean((1, 2)))

    def loss(weights: Any, batch: Any) -> jax.Array:
        logits = Net().apply(weights, batch["images"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    def batch() -> Any:
        images = _normal(0, 256, 224, 224, 3, dtype="bfloat16")
        return {"images": images, "labels": _integers(1000, 256)}

    return _trained(loss, lambda: Net().init(jax.random.key(0), jnp.ones((1, 8, 8, 3))), batch)


def recurrent() -> Case:
    def loss(weights: Any, sequence: jax.Array) -> jax.Array:
        def cell(h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
            return jnp.tanh(h @ weights["state"] + x @ weights["input"]), None

        return (lax.scan(cell, sequence[0], sequence)[0] ** 2).mean()

    def weights() -> Any:
        return {
            "state": _normal(0, 512, 512, scale=0.04),
            "input": _normal(1, 512, 512, scale=0.04),
        }

    return _trained(loss, weights, lambda: _normal(2, 128, 64, 512))


def embedding() -> Case:
    def loss(table: jax.Array, ids: jax.Array) -> jax.Array:
        return (table[ids].sum(1) ** 2).mean()

    rows = 4_000_000
    return _trained(loss, lambda: _normal(0, rows, 128), lambda: _integers(rows, 65536, 16))


def decode() -> Case:
    layers, batch, context, width = 8, 32, 4096, 4096

    @partial(jax.jit, donate_argnums=0)
    def step(cache: Any, weights: Any, x: jax.Array, position: jax.Array) -> Any:
        new_cache = []
        for held, w in zip(cache, weights, strict=True):
            q = (x @ w["q"]).reshape(batch, 8, 4, 128)
            k, v = (
                held[name].at[:, :, position].set((x @ w[name]).reshape(batch, 8, 128))
                for name in "kv"
            )
            scores = jax.nn.softmax(jnp.einsum("bhgd,bhtd->bhgt", q, k) / 128**0.5)
            x += jnp.einsum("bhgt,bhtd->bhgd", scores, v).reshape(x.shape) @ w["o"]
            x += jax.nn.gelu(x @ w["up"]) @ w["down"]
            new_cache.append({"k": k, "v": v})
        return new_cache, x

    def arguments() -> tuple[Any, ...]:
        small = partial(_normal, dtype="bfloat16", scale=0.01)
        shapes = dict.fromkeys("qo", (width, width)) | dict.fromkeys("kv", (width, 1024))
        shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
        weights = [
            {name: small(n, *shape) for name, shape in shapes.items()} for n in range(layers)
        ]
        cache = [{name: small(n, batch, 8, context, 128) for name in "kv"} for n in range(layers)]
        return cache, weights, small(0, batch, width), jnp.int32(context - 1)

    return step, arguments


def int8_weights() -> Case:
    @jax.jit
    def step(weights: Any, x: jax.Array) -> jax.Array:
        for weight in weights:
            x = (x @ weight.astype("bfloat16")) * 2**-12
        return x

    def arguments() -> tuple[Any, ...]:
        weights = [_normal(seed, 16384, 16384, dtype="int8", scale=32) for seed in range(4)]
        return weights, _normal(9, 16, 16384, dtype="bfloat16")

    return step, arguments


def stencil() -> Case:
    def relax(_: Any, u: jax.Array) -> jax.Array:
        return sum(jnp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1)) / 4

    return jax.jit(lambda u: lax.fori_loop(0, 100, relax, u)), lambda: (_normal(0, 8192, 8192),)


def sort() -> Case:
    return jax.jit(lambda x: jnp.argsort(x)), lambda: (_normal(0, 1024, 65536),)


def fft() -> Case:
    def blur(x: jax.Array) -> jax.Array:
        return jnp.fft.irfft2(jnp.fft.rfft2(x) * jnp.linspace(1, 0, 1025))

    return jax.jit(blur), lambda: (_normal(0, 64, 2048, 2048),)


def solve() -> Case:
    def arguments() -> tuple[Any, ...]:
        return _normal(0, 4096, 4096), _normal(1, 4096, 64)

    return jax.jit(lambda a, b: jnp.linalg.solve(a, b)), arguments


STEPS = {
    case.__name__: case
    for case in (
        matmul,
        mlp_float32,
        transformer_cudnn,
        transformer_unfused,
        built_in_gpt2,
        convnet,
        recurrent,
        embedding,
        decode,
        int8_weights,
        stencil,
        sort,
        fft,
        solve,
    )
}
