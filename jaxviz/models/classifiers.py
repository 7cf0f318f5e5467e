"""Two image classifiers, small enough to read at a glance."""

import jax
from flax import nnx


class MLP(nnx.Module):
    """Maps (batch, 784) to ten logits."""

    def __init__(self, rngs: nnx.Rngs, width: int = 256, depth: int = 3) -> None:
        self.input = nnx.Linear(784, width, rngs=rngs)
        self.hidden = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(depth)])
        self.output = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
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

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv in (self.conv1, self.conv2):
            x = nnx.avg_pool(nnx.relu(conv(x)), (2, 2), strides=(2, 2))
        return self.output(nnx.relu(self.dense(x.reshape(len(x), -1))))
