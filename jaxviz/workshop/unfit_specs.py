"""Notebook 05: a Conv + Dense train state, and its step."""

from typing import Any

import jax
import optax
from flax import linen as nn

_OPTIMIZER = optax.sgd(0.01, momentum=0.9)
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
    return {"params": params, "opt_state": _OPTIMIZER.init(params)}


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
    updates, opt_state = _OPTIMIZER.update(grads, state["opt_state"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss
