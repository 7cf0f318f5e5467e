"""How the time to read a compiled step grows with its size, and how it compares with compiling."""

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.steps import dump

LAYERS = (20, 200)
MOST_GROWTH = 12


def step(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    """FSDP over layers that are not scanned, so the program grows with their number."""

    def loss(weights: list[jax.Array]) -> jax.Array:
        hidden = x
        for number, w in enumerate(weights):
            with jax.named_scope(f"layer{number}"):
                hidden = jax.lax.with_sharding_constraint(jnp.tanh(hidden @ w), P("data"))
        return hidden.sum()

    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))


def cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(layers: int) -> tuple[float, float]:
    """CPU seconds to compile the step, and the fewest of five to read its dump."""
    mesh = Mesh(np.array(jax.devices("cpu")[:8]), ("data",))
    like = partial(jax.ShapeDtypeStruct, dtype="float32", sharding=NamedSharding(mesh, P("data")))
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(mesh):
        lowered = jax.jit(step, donate_argnums=0).lower([like((64, 64))] * layers, like((512, 64)))
        compiling = cpu_seconds(partial(lowered.compile, dump.options(folder)))
        read = partial(jv.read_dump, folder, hardware="h100")
        return compiling, min(cpu_seconds(read) for _ in range(5))


def main() -> bool:
    """Print the figures, and return whether reading grows within its budget."""
    jv.setup(cpu_devices=8)
    (_, small), (compiling, large) = map(measure, LAYERS)
    print(
        f"Reading {LAYERS[1]} layers takes {large:.2f} s: {large / small:.1f}x {LAYERS[0]} layers "
        f"(at most {MOST_GROWTH}x), and {large / compiling:.2f}x their compile."
    )
    return large / small <= MOST_GROWTH


if __name__ == "__main__":
    raise SystemExit(not main())
