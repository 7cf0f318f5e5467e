"""Recorded jobs of a real Slurm, and what JAX's own `initialize` makes of their tasks.

Each line of the fixture is a job on two nodes of eight GPUs, which were device files with no
hardware behind them. Slurm was 22.05.8 or 24.11.5, and Open MPI 4.1.4, or 5.0.11 where the
command has --bind-to. A script without directives was run by bash. A job that failed has what was
`said`, in the newer version's words. One that ran has the `gpus` that it held, what Slurm `warned`
of, and for each node a word for each task: the GPUs that it could see, and after "=" its
JAX_LOCAL_DEVICE_IDS.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from jax._src import distributed

LINES = (Path(__file__).parents[1] / "fixtures/slurm-runs.jsonl").read_text().splitlines()
RUNS = list(map(json.loads, LINES))


def recorded(directives, body):
    runs = [run for run in RUNS if (run["directives"], run["body"]) == (directives, body)]
    assert runs, f"Run this job on Slurm, and add it to the fixture: {[directives, body]}"
    assert all("said" not in run for run in runs), runs
    return runs[-1]


def processes(run):
    """Each process's node and variables. A recording holds only those that name GPUs."""
    layout = [node.split() for node in run["nodes"]]
    total, rank = sum(map(len, layout)), 0
    for node, tasks in enumerate(layout):
        on_node = set("".join(task.partition("=")[0] for task in tasks)) - {"-"}
        for local_id, task in enumerate(tasks):
            seen, _, ids = task.partition("=")
            environ = {"SLURM_JOB_ID": "1", "SLURM_LOCALID": 0, "SLURM_PROCID": 0}
            if seen != "-":
                environ["CUDA_VISIBLE_DEVICES"] = ",".join(seen)
                environ["SLURM_GPUS_ON_NODE"] = len(on_node)
            for number in re.findall(r"--gpus-per-task=(\d+)", run["directives"]):
                environ["SLURM_GPUS_PER_TASK"] = number
            if ids:
                environ["JAX_LOCAL_DEVICE_IDS"] = ids
            if "srun" in run["body"]:
                environ |= {
                    "SLURM_STEP_NODELIST": "127.0.0.1",
                    "SLURM_STEP_TASKS_PER_NODE": ",".join(str(len(each)) for each in layout),
                    "SLURM_NTASKS": total,
                    "SLURM_NODEID": node,
                    "SLURM_PROCID": rank,
                    "SLURM_LOCALID": local_id,
                }
            elif "mpirun" in run["body"]:
                environ |= {
                    "OMPI_MCA_orte_hnp_uri": "1819803648.0;tcp://127.0.0.1:58113",
                    "OMPI_COMM_WORLD_SIZE": total,
                    "OMPI_COMM_WORLD_RANK": rank,
                    "OMPI_COMM_WORLD_LOCAL_SIZE": len(tasks),
                    "OMPI_COMM_WORLD_LOCAL_RANK": local_id,
                }
            rank += 1
            yield node, {name: str(value) for name, value in environ.items()}


def initialize(environ, **options):
    """The size of the process's world, and the ids that JAX takes. No connection is made."""
    state, chosen = distributed.State(), {}
    with (
        mock.patch.object(os, "environ", environ),
        mock.patch.object(distributed, "_jax"),
        mock.patch.object(distributed.config, "update", chosen.__setitem__),
    ):
        state.initialize(**options)
    return state.num_processes, list(map(int, chosen["jax_cuda_visible_devices"].split(",")))


class Outcome(NamedTuple):
    trainings: int  # Groups of processes that know nothing of each other.
    idle: int  # GPUs of the job that no process takes.
    clashes: int  # Requests for a GPU that is hidden, or that another process has taken.


HEALTHY_RUN = Outcome(trainings=1, idle=0, clashes=0)


def replay(run, ids=lambda environ: None, joins=True):
    """What becomes of a job. If the program `joins`, it calls initialize() with these `ids`."""
    everyone = list(processes(run))
    asked, worlds = [], set()
    for node, environ in everyone:
        seen = environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", "")
        world, wanted = 1, range(len(seen))
        if joins:
            world, wanted = initialize(environ, local_device_ids=ids(environ))
        worlds.add(world)
        asked += [(node, seen[index]) if index < len(seen) else None for index in wanted]
    [world] = worlds
    taken = set(asked) - {None}
    return Outcome(len(everyone) // world, run["gpus"] - len(taken), len(asked) - len(taken))
