"""The launch check from inside a running task, which has its variables to go by."""

from collections.abc import Mapping

from jaxviz.checks.report import Finding, Report
from jaxviz.cluster import environment, findings
from jaxviz.text import count, ranges


def check_environment(environ: Mapping[str, str]) -> Report:
    """What a bare `jax.distributed.initialize()` would do in the process with these variables."""
    if "SLURM_JOB_ID" not in environ or environment.OPEN_MPI_RANK in environ:
        return Report()
    seen = environment.visible_gpus(environ)
    if "SLURM_STEP_NODELIST" not in environ:
        nodes = environ.get("SLURM_JOB_NUM_NODES", environ.get("SLURM_NNODES", "1"))
        return Report([findings.no_srun(int(nodes), int(environ.get("SLURM_NTASKS", "1")), seen)])
    if not seen:
        return Report()  # A job on CPUs or TPUs, or GPUs that Slurm does not manage.
    task, tasks = environment.local_task(environ)
    chosen = environment.ids_in(environ.get(environment.IDS_VARIABLE, ""))
    ids = set(chosen or [task])
    cause = f"{environment.IDS_VARIABLE} names {ranges(chosen)}." if chosen else findings.BARE
    on_node = int(environ.get("SLURM_GPUS_ON_NODE", seen))
    try:
        right = environment.local_device_ids(environ) or []
        fix = f"Call {findings.ADAPTIVE_CALL}, which is {right} in this process."
    except ValueError:
        right = []
        fix = "Give --ntasks-per-node and --gpus-per-node the same number, and bind no GPUs."
    facts = (
        f"This process is one of {count(tasks, 'task')} on its node and sees {count(seen, 'GPU')}"
    )
    if max(ids) >= seen:
        message = f"{facts}, but asks for GPU {max(ids)}. {cause} {findings.FROM_ZERO}"
        return Report([Finding("missing-gpu", "error", (), message, fix)])
    if "SLURM_GPUS_ON_NODE" in environ and len(ids) * tasks > on_node:
        message = f"{facts}. The node's {count(on_node, 'GPU')} cannot give each task {len(ids)}."
        return Report([Finding("missing-gpu", "warning", (), f"{message} {cause}", fix)])
    if len(ids) < len(right):
        message = f"{facts}. It would use {len(ids)} where {len(right)} are its share. {cause}"
        return Report([Finding("idle-gpus", "warning", (), message, fix)])
    return Report()
