"""Mend a step by looking inside it: choose what to recompute, and remove a gather."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxviz.compiler.result import DryRun
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, WrongAnswer, require

_MOST_RECOMPUTED = 2
_LAYERS, _SEQUENCES, _LENGTH, _WIDTH, _HEADS = 24, 64, 1024, 2048, 16
_PLAN = Plan({"data": common.DEVICES}, {"x": P("data")})


def _norm(w: Any, x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def _attention(w: Any, x: jax.Array) -> jax.Array:
    heads = x.reshape(*x.shape[:2], _HEADS, -1)
    scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", heads, heads))
    return x + jnp.einsum("bhqk,bkhd->bqhd", scores, heads).reshape(x.shape)


def _up(w: Any, x: jax.Array) -> jax.Array:
    return x @ w["up"]


def _gelu(w: Any, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x)


def _down(w: Any, x: jax.Array) -> jax.Array:
    return x @ w["down"]


_PARTS = {"norm": _norm, "attention": _attention, "up": _up, "gelu": _gelu, "down": _down}


def recompute() -> Exercise:
    return Exercise(_judge_parts, picture=_run(frozenset()).figure("peak"))


def _judge_parts(parts: Any) -> Verdict:
    wanted = "the parts as a list of names, such as ['norm', 'up']"
    require(parts, list | tuple | set, wanted)
    for part in parts:
        require(part, str, wanted)
    names = frozenset(part.strip().lower() for part in parts)
    if unknown := sorted(names - set(_PARTS)):
        raise WrongAnswer(f"There is no part {unknown[0]!r}. Choose from {', '.join(_PARTS)}.")
    if len(names) > _MOST_RECOMPUTED:
        raise WrongAnswer(f"Choose at most {_MOST_RECOMPUTED} parts, not {len(names)}.")
    # A share and not a size, since XLA's bytes differ between releases.
    before, run = _run(frozenset()), _run(names)
    assert run.flops
    assert before.flops
    share = run.total_bytes / before.total_bytes
    facts = (
        f"By the CPU compiler's estimate a device holds {size(run.total_bytes)}, which is "
        f"{share:.0%} of {size(before.total_bytes)}, and does "
        f"{run.flops / before.flops - 1:.0%} more FLOPs."
    )
    if share > 0.5:
        facts += " That is over half. Which scopes still save the most for the backward pass?"
    return Verdict(share <= 0.5, facts, run.figure("peak"))


@cache
def _run(recomputed: frozenset[str]) -> DryRun:
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        for name, part in _PARTS.items():
            with jax.named_scope(name):
                x = (jax.checkpoint(part) if name in recomputed else part)(w, x)
        return x, None

    def step(weights: Any, x: jax.Array) -> Any:
        return jax.grad(lambda weights: jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2))(weights)

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "float32")

    weights = {"up": array(_LAYERS, _WIDTH, 4 * _WIDTH), "down": array(_LAYERS, 4 * _WIDTH, _WIDTH)}
    return common.dry_run(step, weights, array(_SEQUENCES, _LENGTH, _WIDTH), plan=_PLAN)


def running_features(x: jax.Array, w: jax.Array) -> jax.Array:
    steps = x.swapaxes(0, 1)
    rows = steps.reshape(-1, x.shape[-1])
    features = jnp.tanh(rows @ w)
    totals = jnp.cumsum(features.reshape(*steps.shape[:2], -1), axis=0)
    return totals.swapaxes(0, 1)


def surprise_gather() -> Exercise:
    common.simulated()
    return Exercise(_judge_features, picture=_compiled(running_features).listing())


def _inputs(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """No two sizes are equal, so that a mixed-up dimension cannot pass."""
    random = np.random.default_rng(seed)
    x, w = (random.standard_normal(shape, "float32") for shape in ((16, 24, 32), (32, 40)))
    return x, w / 4


def _compiled(fn: Callable[..., Any]) -> DryRun:
    def step(x: jax.Array, w: jax.Array) -> Any:  # Rules go by these names.
        return fn(x, w)

    return common.dry_run(step, *_inputs(0), plan=_PLAN, out_specs=P("data"))


def _judge_features(fn: Any) -> Verdict:
    require(fn, Callable, "a function of (x, w), without calling it")
    for seed in (0, 1):
        arrays = dict(zip("xw", _inputs(seed), strict=True))
        placed = _PLAN.place(arrays, devices=common.simulated())
        with jax.set_mesh(placed["x"].sharding.mesh):
            got = jax.jit(fn)(placed["x"], placed["w"])
        require(got, jax.Array, "a function that returns an array")
        expected = np.cumsum(np.tanh(arrays["x"] @ arrays["w"]), axis=1)
        if got.shape != expected.shape:
            raise WrongAnswer(f"The result must have shape {expected.shape}, not {got.shape}.")
        if not np.allclose(got, expected, rtol=1e-3, atol=1e-3):
            raise WrongAnswer(
                "The values differ. The result at a position is the sum of tanh(x @ w) over that "
                "sequence's positions so far."
            )
    run = _compiled(fn)
    if run.traffic_bytes:
        hint = (
            f"The values are right, but a device still moves {size(run.traffic_bytes)}. "
            "On which line does the spec lose 'data'?"
        )
        return Verdict(False, hint, run.listing())
    return Verdict(
        True, "The values are right on simulated devices, and nothing is sent.", run.listing()
    )
