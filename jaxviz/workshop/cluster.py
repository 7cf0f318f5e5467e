"""A Slurm job in miniature: real JAX processes on this machine, with CPU devices for GPUs."""

import contextlib
import faulthandler
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jaxviz import limits
from jaxviz.cluster import environment
from jaxviz.placement.reader import inspect
from jaxviz.text import count

# Chosen so that a job runs on a laptop. The manual states the same numbers.
PROCESSES = 8
DEVICES_PER_NODE = 16

# These would make JAX see another cluster, or other devices, than the one described.
_NOT_INHERITED = ("SLURM", "OMPI_", "JAX_", "XLA_", "HIP_", "ROCR_", "KUBERNETES_")


@dataclass(frozen=True, repr=False)
class Job:
    """What the processes of `run` reported.

    Attributes:
        ids: For each process, the local devices that it took.
        devices: What `jax.device_count()` gave.
        allocated: How many simulated GPUs the job was given.
    """

    ids: tuple[tuple[int, ...], ...]
    devices: int
    allocated: int

    def __repr__(self) -> str:
        lines = [f"process {rank} took local devices {list(i)}" for rank, i in enumerate(self.ids)]
        total = f"JAX sees {self.devices} of {count(self.allocated, 'simulated GPU')}."
        return "\n".join([*lines, total])


def script(nodes: int, tasks_per_node: int, gpus_per_node: int, *, bind: bool = False) -> str:
    """Write an sbatch script that starts train.py.

    Args:
        nodes: How many machines to ask for.
        tasks_per_node: How many processes to start on each.
        gpus_per_node: How many GPUs to ask for on each.
        bind: Let each task see only its own share of the node's GPUs.

    Returns:
        The script's text.

    Example:
        >>> from jaxviz.workshop import cluster
        >>> jv.check_launch(cluster.script(nodes=2, tasks_per_node=1, gpus_per_node=4)).summary
        'JAX uses 2 of 8 GPUs'
    """
    lines = [f"--nodes={nodes}", f"--ntasks-per-node={tasks_per_node}"]
    lines.append(f"--gpus-per-node={gpus_per_node}")
    option = f" --gpus-per-task={max(1, gpus_per_node // tasks_per_node)}" if bind else ""
    directives = "".join(f"#SBATCH {line}\n" for line in lines)
    return f"#!/bin/bash\n{directives}srun{option} python train.py\n"


def run(
    nodes: int,
    tasks_per_node: int,
    gpus_per_node: int,
    *,
    pass_ids: bool = False,
    snapshot: str | Path | None = None,
    timeout: float = 120,
) -> Job:
    """Start one process for each task, under the variables that srun would set.

    Args:
        nodes: How many machines to simulate.
        tasks_per_node: How many processes to start for each.
        gpus_per_node: How many GPUs to simulate on each, with CPU devices.
        pass_ids: Give `jv.local_device_ids()` to `jax.distributed.initialize`.
        snapshot: A file in which process 0 saves the placement of a small state on all devices.
        timeout: Seconds after which the processes are ended.

    Returns:
        The devices that each process took, and how many JAX counted in all.

    Example:
        >>> from jaxviz.workshop import cluster
        >>> cluster.run(nodes=1, tasks_per_node=1, gpus_per_node=2)
        process 0 took local devices [0]
        JAX sees 1 of 2 simulated GPUs.
    """
    sizes = {"nodes": nodes, "tasks_per_node": tasks_per_node, "gpus_per_node": gpus_per_node}
    for name, size in sizes.items():
        limits.require_positive(size, name)
    fix = "jv.check_launch predicts larger jobs without running them."
    limits.require(nodes * tasks_per_node, PROCESSES, "local processes", fix)
    limits.require(gpus_per_node, DEVICES_PER_NODE, "simulated GPUs on a node", fix)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        files = [Path(name, str(rank)) for rank in range(nodes * tasks_per_node)]
        processes = []
        for rank, file in enumerate(files):
            orders = [str(file), pass_ids, snapshot and str(snapshot), timeout]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, json.dumps(orders)],
                env=_environment(rank, nodes, tasks_per_node, gpus_per_node, port),
                stdin=subprocess.DEVNULL,
                stdout=cleanup.enter_context(file.with_suffix(".log").open("w")),
                stderr=subprocess.STDOUT,
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)  # JAX takes SIGTERM for a notice of preemption.
            processes.append(process)
        _wait(processes, files, timeout)
        answers = [json.loads(file.read_text()) for file in files]
    ids = tuple(tuple(answer["ids"]) for answer in answers)
    return Job(ids, answers[0]["devices"], nodes * gpus_per_node)


def _environment(rank: int, nodes: int, tasks: int, gpus: int, port: int) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_NOT_INHERITED) and not name.lower().endswith("_proxy")
    }
    return {
        **inherited,
        **environment.task_variables(rank % tasks, tasks, gpus, range(gpus)),
        "SLURM_JOB_ID": "1",
        "SLURM_NTASKS": str(nodes * tasks),
        "SLURM_PROCID": str(rank),
        "SLURM_NODEID": str(rank // tasks),
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks}(x{nodes})",
        "SLURM_STEP_NODELIST": ",".join(["127.0.0.1"] * nodes),
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",  # The default is every interface.
        "JAX_PLATFORMS": "cpu",
    }


def _wait(processes: list[subprocess.Popen[bytes]], files: list[Path], timeout: float) -> None:
    """Stop at the first failure, because the others would wait for that process for minutes."""
    deadline = time.monotonic() + timeout
    while (codes := [process.poll() for process in processes]) != [0] * len(processes):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The job took over {timeout:g} s and was ended. Raise timeout=.")
        for rank, code in enumerate(codes):
            if code:
                log = files[rank].with_suffix(".log").read_text(errors="replace")
                raise RuntimeError(f"Process {rank} failed:\n{log[-2000:]}")
        time.sleep(0.05)


def _task(answer: str, pass_ids: bool, snapshot: str | None, timeout: float) -> None:
    """What each process of `run` does. It writes what it saw to the file `answer`."""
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
    _task(*json.loads(sys.argv[1]))
