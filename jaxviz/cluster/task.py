"""The launch check from inside a running task, which has its variables to go by."""

from collections.abc import Mapping
from importlib.util import find_spec

import jax

from jaxviz.checks.report import Finding, Report
from jaxviz.cluster import environment, findings
from jaxviz.cluster.environment import OPEN_MPI_RANK
from jaxviz.text import count, ranges

_HYDRA_RANK = "MPI_LOCALRANKID"  # From the mpirun of MPICH and Intel MPI.


def is_launched(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in ("SLURM_JOB_ID", OPEN_MPI_RANK, _HYDRA_RANK))


def check_environment(environ: Mapping[str, str], gpus: int = 0) -> Report:
    """What a bare `jax.distributed.initialize()` would do in the process with these variables.

    `gpus` is how many JAX found, which counts where no variable lists them.
    """
    if not is_launched(environ):
        return Report()
    if problem := _undetected_mpi(environ):
        return Report([Finding("mpi-undetected", "error", (), problem, findings.USE_MPI4PY)])
    under_mpirun = OPEN_MPI_RANK in environ
    listed = environment.visible_gpus(environ) is not None
    if gpus and not listed:
        environ = {**environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    seen = environment.visible_gpus(environ)
    if "SLURM_STEP_NODELIST" not in environ and not under_mpirun:
        nodes = environ.get("SLURM_JOB_NUM_NODES", environ.get("SLURM_NNODES", "1"))
        return Report([findings.no_srun(int(nodes), int(environ.get("SLURM_NTASKS", "1")), seen)])
    if not seen:
        return Report()  # A job on CPUs or TPUs, or GPUs that Slurm does not manage.
    task, tasks = environment.local_task(environ)
    chosen = environment.ids_in(environ.get(environment.IDS_VARIABLE, ""))
    ids = set(chosen or [task])
    cause = findings.BARE_MPI if under_mpirun else findings.BARE
    if chosen:
        cause = f"{environment.IDS_VARIABLE} names {ranges(chosen)}."
    elif _is_alone(environ):
        cause += f" {findings.ALONE}"
    on_node = int(environ.get("SLURM_GPUS_ON_NODE", seen))
    try:
        right = environment.local_device_ids(environ) or []
    except ValueError:
        right = []
    bound = tasks > 1 and seen < on_node
    if right and listed and not bound:
        fix = (
            f"Call {findings.ADAPTIVE_CALL}, which is {right} in this process. "
            "doctor cannot see that call, so then give it --skip=launch."
        )
    elif under_mpirun:
        fix = f"Start one process for each GPU, with mpirun -N {on_node}."
    else:
        fix = f"Ask for --ntasks-per-node={on_node} --gpus-per-node={on_node}, and bind no GPUs."
    facts = (
        f"This process is one of {count(tasks, 'task')} on its node and sees {count(seen, 'GPU')}"
    )
    if max(ids) >= seen:
        message = f"{facts}, but asks for GPU {max(ids)}. {cause} {findings.FROM_ZERO}"
        return Report([Finding("missing-gpu", "error", (), message, fix)])
    if (not listed or "SLURM_GPUS_ON_NODE" in environ) and len(ids) * tasks > on_node:
        message = f"{facts}. The node's {count(on_node, 'GPU')} cannot give each task {len(ids)}."
        return Report([Finding("missing-gpu", "warning", (), f"{message} {cause}", fix)])
    if len(ids) < len(right):
        message = f"{facts}. It would use {len(ids)} where {len(right)} are its share. {cause}"
        return Report([Finding("idle-gpus", "warning", (), message, fix)])
    return Report([Finding("bound-gpus", "note", (), findings.BOUND, fix)] if bound else [])


def _is_alone(environ: Mapping[str, str]) -> bool:
    if OPEN_MPI_RANK in environ:
        return environ.get("OMPI_COMM_WORLD_SIZE") == "1"
    return environ.get("SLURM_STEP_TASKS_PER_NODE") == "1"


def _undetected_mpi(environ: Mapping[str, str]) -> str | None:
    """Why this JAX cannot tell which of mpirun's processes it is."""
    if OPEN_MPI_RANK not in environ:
        return "JAX detects no MPI but Open MPI by itself." if _HYDRA_RANK in environ else None
    if "OMPI_MCA_orte_hnp_uri" in environ:  # Open MPI 4 and older set this.
        return None
    if jax.__version_info__ >= (0, 11, 2) and find_spec("mpi4py"):
        return None
    return f"This is Open MPI 5 or newer, with JAX {jax.__version__}. {findings.OPEN_MPI_5}"
