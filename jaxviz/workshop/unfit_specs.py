"""Notebook 05: a Conv + Dense train state, and specs for it with any of four mistakes."""

from collections.abc import Collection
from typing import Any

import jax
import optax
from flax import linen as nn
from flax.core import FrozenDict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MISTAKES = ("structure", "shape-tuple", "rank", "indivisible")
OPTIMIZER = optax.sgd(0.01, momentum=0.9)
IMAGE_SHAPE = (8, 8, 1)


class ConvDense(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        features = nn.relu(nn.Conv(32, (3, 3))(images))
        return nn.Dense(16)(features.reshape(len(images), -1))


def init_state() -> dict[str, Any]:
    params = ConvDense().init(jax.random.key(0), jax.numpy.ones((1, *IMAGE_SHAPE)))["params"]
    return {"params": params, "opt_state": OPTIMIZER.init(params)}


def state_and_specs(mistakes: Collection[str] = MISTAKES) -> tuple[Any, Any]:
    """An abstract state, and specs that split it over axis 'MP'."""
    params = jax.eval_shape(init_state)["params"]
    if "shape-tuple" in mistakes:
        params["Dense_0"]["kernel"] = params["Dense_0"]["kernel"].shape
    state = jax.eval_shape(lambda p: {"params": p, "opt_state": OPTIMIZER.init(p)}, params)
    conv = P(None, "MP") if "indivisible" in mistakes else P(None, None, None, "MP")
    specs: Any = {
        "Conv_0": {"bias": P(None, None) if "rank" in mistakes else P(), "kernel": conv},
        "Dense_0": {"bias": P(), "kernel": P(None, "MP")},
    }
    # None in place of the optimizer's EmptyState looks like a fifth mistake, but JAX accepts it.
    momentum = (optax.TraceState(specs), None)
    given = FrozenDict(specs) if "structure" in mistakes else specs
    return state, {"params": given, "opt_state": momentum}


def jax_error(state: Any, specs: Any, mesh: Mesh) -> str | None:
    """What `jit` raises for these `out_shardings`, if anything."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    try:
        jax.jit(lambda state: state, out_shardings=shardings).lower(state)
    except ValueError as error:
        return " ".join(str(error).split())
    return None


def errors_one_by_one(mesh: Mesh) -> list[tuple[str, str]]:
    """Each error that JAX raises, with the mistake whose correction makes it go away."""
    left, errors = list(MISTAKES), []
    while error := jax_error(*state_and_specs(left), mesh):
        without = {m: state_and_specs([other for other in left if other != m]) for m in left}
        cause = next(m for m in left if jax_error(*without[m], mesh) != error)
        errors.append((cause, error))
        left.remove(cause)
    return errors


@jax.jit
def train_step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        logits: Any = ConvDense().apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, opt_state = OPTIMIZER.update(grads, state["opt_state"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss
