"""The program that each process of `cluster.run` runs."""

import faulthandler
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np

from jaxviz.cluster import environment
from jaxviz.placement.reader import inspect


def main(answer: str, pass_ids: bool, snapshot: str | None, timeout: float) -> None:
    faulthandler.dump_traceback_later(timeout, exit=True)  # In case the notebook dies first.
    # Nothing here communicates, and gloo would listen on the machine's public address.
    jax.config.update("jax_cpu_collectives_implementation", None)
    passed = environment.local_device_ids() if pass_ids else None
    jax.distributed.initialize(local_device_ids=passed)

    # JAX applies its choice to GPUs alone, so make as many CPU devices as it chose GPUs.
    seen = environment.visible_gpus(os.environ) or 0
    chosen = jax.config.values["jax_cuda_visible_devices"]
    ids = list(range(seen) if chosen == "all" else map(int, chosen.split(",")))
    if max(ids) >= seen:
        print(f"JAX asked for GPU {max(ids)}, but only ids below {seen} exist.", flush=True)
        os._exit(1)  # An ordinary exit waits for the other processes.
    jax.config.update("jax_num_cpu_devices", len(ids))

    devices = jax.devices()
    if snapshot:
        mesh, rows = jax.sharding.Mesh(devices, ("data",)), 4 * len(devices)
        state = {}
        for name, shape, axes in ("batch", (rows, 16), ["data"]), ("weights", (16, 8), []):
            ones, sharding = np.ones(shape, "float32"), jax.NamedSharding(mesh, jax.P(*axes))
            state[name] = jax.make_array_from_callback(shape, sharding, ones.__getitem__)
        if jax.process_index() == 0:
            inspect(state).save(snapshot)
    Path(answer).write_text(json.dumps({"ids": ids, "devices": len(devices)}))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
