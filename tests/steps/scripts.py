"""A small training script that tests edit as a team would, and its dry runs."""

import linecache
from functools import cache
from pathlib import Path

from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import struct

SAVED_RUN = Path(__file__).parents[1] / "fixtures" / "jaxviz-run-v1.json"
SCRIPT = """\
import jax
import jax.numpy as jnp


def dense(x, w):
    return x @ w


def loss(weights, x):
    for n, layer in enumerate(weights):
        with jax.named_scope(f"layer_{n}"):
            h = dense(x, layer["up"])
            h = jnp.tanh(h)
            x = dense(h, layer["down"])
    return jnp.sum(x * x)


def step(weights, x):
    gradients = jax.grad(loss)(weights, x)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)
"""
RULES = {"up": P(None, "model"), "down": P("model"), "x": P("data")}


@cache
def run_of(script=SCRIPT, file="/team/model.py", layers=3, batch=1024):
    """The script is registered as a notebook's cell is, so it can claim any path."""
    linecache.cache[file] = (len(script), None, script.splitlines(keepends=True), file)
    names = {}
    exec(compile(script, file, "exec"), names)
    weights = [{"up": struct(64, 256), "down": struct(256, 64)} for _ in range(layers)]
    step = jv.Step(names["step"], weights, struct(batch, 64), donate_argnums=0)
    plan = jv.Plan("data=4, model=2", RULES)
    return jv.dry_run(step, plan=plan, hardware="h100", compiler="cpu")


def edited(old, new, script=SCRIPT):
    assert old in script
    return script.replace(old, new)
