"""Print a training step's memory by a dry run, and by the allocator after really running it.

The allocator's peak never falls, so each measurement needs a process of its own.
"""

import json

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxviz as jv


def step(weights, batch):
    def loss_of(weights):
        x = batch
        for weight in weights:
            x = jax.nn.gelu(x @ weight)
        return (x**2).mean()

    gradients = jax.grad(loss_of)(weights)
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)


def measure(width, donate, shard_weights):
    jv.setup()
    devices = jax.devices()[: 2 ** int(np.log2(jax.device_count()))]
    rules = {"batch": P("data"), "weights/*": P("data") if shard_weights else P()}
    arrays = {
        "weights": [np.full((width, width), 1 / width, "float32") for _ in range(8)],
        "batch": np.ones((4 * width * len(devices), width), "float32"),
    }
    placed = jv.Plan({"data": len(devices)}, rules).place(arrays, devices=devices)
    arguments, donated = (placed["weights"], placed["batch"]), (0,) if donate else ()

    # Autotuning tries kernels on scratch buffers, which would count towards the peak.
    options = {"xla_gpu_autotune_level": 0}
    real = jax.jit(step, donate_argnums=donated).lower(*arguments).compile(options)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arguments
    )
    jax.block_until_ready(real(*arguments))
    peak = (devices[0].memory_stats() or {}).get("peak_bytes_in_use")

    run = jv.dry_run(step, *shapes, donate_argnums=donated)
    sizes = real.memory_analysis()
    compiled = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    compiled += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    print(json.dumps({"dry_run": run.total_bytes, "compiled": compiled, "peak": peak}))
