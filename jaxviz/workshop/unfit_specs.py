"""Notebook 05: a Conv + Dense train state, and its step.

The mistakes and JAX's errors serve released copies of the notebook, which do not define their own.
"""

import io
import sys
from collections.abc import Collection
from typing import Any

import jax
import optax
from flax import linen as nn
from flax.core import FrozenDict
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxviz._jax_internals import hooks

MISTAKES = ("structure", "shape-tuple", "rank", "indivisible")
OPTIMIZER = optax.sgd(0.01, momentum=0.9)
IMAGE_SHAPE = (8, 8, 1)


class ConvDense(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        features = nn.relu(nn.Conv(32, (3, 3))(images))
        return nn.Dense(16)(features.reshape(len(images), -1))


def init_state() -> dict[str, Any]:
    """Create the train state.

    Returns:
        `{"params": ..., "opt_state": ...}`, of real arrays.

    Example:
        >>> from jaxviz.workshop.unfit_specs import init_state
        >>> init_state()["params"]["Conv_0"]["kernel"].shape
        (3, 3, 1, 32)
    """
    params = ConvDense().init(jax.random.key(0), jax.numpy.ones((1, *IMAGE_SHAPE)))["params"]
    return {"params": params, "opt_state": OPTIMIZER.init(params)}


def state_and_specs(mistakes: Collection[str] = MISTAKES) -> tuple[Any, Any]:
    """Describe the train state, and write specs that split it over axis 'MP'.

    Args:
        mistakes: Which of `MISTAKES` to make.

    Returns:
        The abstract state, and its tree of specs.

    Example:
        >>> from jaxviz.workshop.unfit_specs import state_and_specs
        >>> jv.check_specs(*state_and_specs(["rank"]), {"MP": 8}).findings[0].code
        'rank'
    """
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
    """Ask `jit` whether it accepts specs as the `out_shardings` of a state.

    Args:
        state: A tree of arrays or shapes.
        specs: A tree of specs.
        mesh: The mesh whose axes the specs name.

    Returns:
        JAX's error message on one line, or None if it accepts them.

    Example:
        >>> from jaxviz.workshop.unfit_specs import jax_error
        >>> print(jax_error(np.ones(8), P("MP"), jax.make_mesh((8,), ("MP",))))
        None
    """
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    try:
        # JAX 0.12 prints a stray line before it raises.
        with hooks.replaced(sys, "stdout", lambda _: io.StringIO()):
            jax.jit(lambda state: state, out_shardings=shardings).lower(state)
    except ValueError as error:
        return " ".join(str(error).split())
    return None


def errors_one_by_one(mesh: Mesh) -> list[tuple[str, str]]:
    """Make all the mistakes, then correct them in the order in which `jit` objects.

    Args:
        mesh: A mesh with the axis 'MP'.

    Returns:
        Each mistake, with the error that correcting it removed.

    Example:
        >>> from jaxviz.workshop.unfit_specs import errors_one_by_one
        >>> len(errors_one_by_one(jax.make_mesh((8,), ("MP",))))
        4
    """
    left, errors = list(MISTAKES), []
    while error := jax_error(*state_and_specs(left), mesh):
        for cause in left:
            if jax_error(*state_and_specs(set(left) - {cause}), mesh) != error:
                break
        errors.append((cause, error))
        left.remove(cause)
    return errors


@jax.jit
def train_step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
    """Take one step of SGD with momentum.

    Args:
        state: A state from `init_state`.
        images: A batch of shape (n, *IMAGE_SHAPE).
        labels: n classes, each below 16.

    Returns:
        The new state, and the loss.

    Example:
        >>> from jaxviz.workshop.unfit_specs import IMAGE_SHAPE, init_state, train_step
        >>> state, loss = train_step(init_state(), np.ones((2, *IMAGE_SHAPE)), np.arange(2))
    """

    def loss_of(params: Any) -> jax.Array:
        logits: Any = ConvDense().apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, opt_state = OPTIMIZER.update(grads, state["opt_state"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss
