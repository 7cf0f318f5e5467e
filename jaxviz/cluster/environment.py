"""What Slurm and Open MPI tell a process about its node, and which GPUs are therefore its own."""

import os
import re
from collections.abc import Mapping, Sequence
from math import ceil

from jaxviz import limits
from jaxviz.cluster.slurm import TASKS_OR_GPUS_PER_NODE
from jaxviz.text import count

IDS_VARIABLE = "JAX_LOCAL_DEVICE_IDS"
VISIBLE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
OPEN_MPI_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"


def local_device_ids(environ: Mapping[str, str] | None = None) -> list[int] | None:
    """This process's share of its node's GPUs, for `jax.distributed.initialize`.

    This starts no backend, so it is safe to call first.

    Args:
        environ: The variables to read, in place of this process's own.

    Returns:
        Ids that count the visible GPUs from 0, as CUDA and ROCm do. If the variables name no
        GPUs, None, which leaves the choice to JAX.

    Example:
        >>> second_of_two = {"SLURM_LOCALID": "1", "SLURM_NTASKS_PER_NODE": "2"}
        >>> jv.local_device_ids({"CUDA_VISIBLE_DEVICES": "4,5,6,7", **second_of_two})
        [2, 3]
    """
    environ = os.environ if environ is None else environ
    if not (seen := visible_gpus(environ)):
        return None
    task, tasks = local_task(environ)
    if "SLURM_GPUS_ON_NODE" in environ:
        on_node = int(environ["SLURM_GPUS_ON_NODE"])
    else:
        bound = seen < tasks or environ.get("SLURM_GPUS_PER_TASK", "").split(":")[-1] == str(seen)
        on_node = seen * tasks if bound else seen
    if seen * tasks <= on_node:  # Slurm has given each task GPUs of its own.
        return list(range(seen))
    if seen < max(tasks, on_node):
        raise ValueError(
            f"{count(tasks, 'task')} share this node's {count(on_node, 'GPU')} and this one sees "
            f"{seen}, so none is surely its own. Run at most one task for each GPU, and bind "
            "no GPUs to tasks."
        )
    return [ordinal for ordinal in range(seen) if ordinal * tasks // seen == task]


def ids_in(value: str) -> list[int] | None:
    """The ids in a value of JAX_LOCAL_DEVICE_IDS."""
    if value and not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", value):
        raise ValueError(f"{IDS_VARIABLE} must be ids such as 0,1, not {value[:40]!r}.")
    limits.require(value.count(",") + 1, TASKS_OR_GPUS_PER_NODE, "ids", "List one node's GPUs.")
    return sorted(set(map(int, value.split(",")))) if value else None


def visible_gpus(environ: Mapping[str, str]) -> int | None:
    """How many GPUs the process can see, or None if its variables do not say."""
    if environ.get(VISIBLE_VARIABLES[0]) == "":
        return 0
    # An invalid entry, such as -1 or Slurm's NoDevFiles, hides itself and all that follow.
    valid = r"(?:\s*(?:\d+|(?:GPU|MIG)-[^,]+)\s*(?:,|$))*"
    lists = [re.match(valid, environ[name]) for name in VISIBLE_VARIABLES if environ.get(name)]
    if lists:
        return min(len(re.findall("[^,]+", match[0])) for match in lists if match)
    return int(environ["SLURM_GPUS_ON_NODE"]) if "SLURM_GPUS_ON_NODE" in environ else None


def local_task(environ: Mapping[str, str]) -> tuple[int, int]:
    """This process's id on its node, and how many tasks the node runs."""
    if OPEN_MPI_RANK in environ:  # Under mpirun, Slurm's variables describe its daemon.
        return int(environ[OPEN_MPI_RANK]), int(environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_JOB_ID" in environ and "SLURM_STEP_NODELIST" not in environ:
        return 0, 1  # The body of a batch script runs once, whatever it asked for.
    task, rank = (int(environ.get(name, "0")) for name in ("SLURM_LOCALID", "SLURM_PROCID"))
    layout = environ.get("SLURM_STEP_TASKS_PER_NODE", environ.get("SLURM_NTASKS_PER_NODE", ""))
    nodes = ranks = 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):  # As in "2(x3),1".
        nodes += int(repeats or 1)
        ranks += int(repeats or 1) * int(tasks)
        here = int(environ["SLURM_NODEID"]) < nodes if "SLURM_NODEID" in environ else rank < ranks
        if here or layout == tasks:
            return task, max(int(tasks), task + 1)
    total, nodes = (int(environ.get(n, "1")) for n in ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES"))
    return task, max(ceil(total / nodes), task + 1)


def task_variables(task: int, tasks: int, gpus: int, seen: Sequence[int]) -> dict[str, str]:
    """What srun tells one of a node's `tasks` about itself and about the node's `gpus`."""
    return {
        "SLURM_LOCALID": str(task),
        "SLURM_STEP_TASKS_PER_NODE": str(tasks),
        "SLURM_GPUS_ON_NODE": str(gpus),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, seen)),
    }
