"""Three sharded computations beside their one-device results, as JSON.

It needs JAX alone and runs on simulated CPU devices, so any release can run it.
"""

import json
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ.pop("JAX_NUM_CPU_DEVICES", None)

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MESH_SHAPES = [(4, 1), (4, 2), (2, 3), (2, 4)]


def compare(shape):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    rows = NamedSharding(Mesh(devices, ("data", "model")), PartitionSpec("data"))
    pieces = [jnp.ones(4), jnp.ones(12)]
    computations = {
        "concatenate": (jnp.concatenate, pieces, jax.device_put(pieces, rows)),
        "linspace": (lambda _: jnp.linspace(0, 1, 16), None, None),
        "uniform": (lambda key: jax.random.uniform(key, (16,)), *[jax.random.key(0)] * 2),
    }
    return {
        name: {
            "sharded": jax.jit(fn, out_shardings=rows)(sharded).tolist(),
            "expected": fn(plain).tolist(),
        }
        for name, (fn, plain, sharded) in computations.items()
    }


runs = [{"mesh": shape, "results": compare(shape)} for shape in MESH_SHAPES]
print(json.dumps({"version": jax.__version__, "runs": runs}))
