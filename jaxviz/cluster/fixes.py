"""The corrected launches that `check_launch` and `jaxviz doctor` advise.

Neither sees the program. One that never calls `jax.distributed.initialize()` is a whole training in
each task, so a fix either keeps one process or says that its tasks need that call.
"""

from typing import NamedTuple

from jaxviz.checks.report import Finding
from jaxviz.cluster.environment import IDS_VARIABLE
from jaxviz.cluster.slurm import Request, Spread, gpus_in, tasks_in

ADAPTIVE_CALL = "jax.distributed.initialize(local_device_ids=jv.local_device_ids())"
USE_MPI4PY = (
    'Install mpi4py and call jax.distributed.initialize(cluster_detection_method="mpi4py"), '
    "or start the program with srun, in one task for each GPU."
)


class Rewrite(NamedTuple):
    """Two ways to ask for a job's GPUs anew, each as the sentences of a fix."""

    task_per_gpu: str
    one_task: str


def rewrite_script(job: Request, spread: Spread, launcher: str, has_ids: bool) -> Rewrite:
    """Options that keep the nodes, GPUs and CPUs of `spread`, and bind no GPUs to tasks."""
    included = f", {launcher}'s included" if launcher else ""

    def replacement(tasks: int) -> str:
        options = _options(job, spread, tasks)
        if job.command == "srun":  # The shell takes directives for comments.
            return (
                f"Give srun these in place of its task, CPU and GPU options:\n{' '.join(options)}"
            )
        directives = "\n".join(f"#SBATCH {option}" for option in options)
        return f"Use these in place of the other task, CPU and GPU options{included}:\n{directives}"

    return Rewrite(
        f"{_task_per_gpu(has_ids)} {replacement(gpus_in(spread))}",
        f"Ask for one task. {replacement(len(spread))}",
    )


def rewrite_counts(gpus: int | None, has_ids: bool = False) -> Rewrite:
    """The same where the script is not at hand, or does not tell how many GPUs a node has."""
    if not gpus:
        return Rewrite(_task_per_gpu(has_ids), "Ask for one task, with the same GPUs and CPUs.")
    return Rewrite(
        f"{_task_per_gpu(has_ids)} Ask for --ntasks-per-node={gpus} --gpus-per-node={gpus}, and "
        "bind no GPUs.",
        f"Ask for one task, with --ntasks-per-node=1 --gpus-per-node={gpus} and the same CPUs.",
    )


def _task_per_gpu(has_ids: bool) -> str:
    without = f", without local_device_ids or {IDS_VARIABLE}" if has_ids else ""
    return (
        f"Run one task for each GPU and call jax.distributed.initialize(){without}. "
        "Tasks that do not call it each train alone."
    )


def _options(job: Request, spread: Spread, tasks: int) -> list[str]:
    """`tasks` is one for each GPU, or one for each node."""
    nodes = len(spread)
    each, left_over = divmod(gpus_in(spread), nodes)
    typed = job.typed.get("gres") or next(iter(job.typed.values()), "")
    model = "" if "," in typed else "".join(typed.rpartition(":")[:2])
    options = [f"--nodes={nodes}"]
    if left_over:
        options += [f"--ntasks={tasks}", f"--gpus-per-task={model}1", "--gpu-bind=none"]
    else:
        mixed = "," in typed and job.gpus_per_node == each
        per_node = typed if mixed else f"{model}{each}"
        options += [f"--ntasks-per-node={tasks // nodes}", f"--gpus-per-node={per_node}"]
    if per_gpu := job.counts.get("cpus-per-gpu"):
        options.append(f"--cpus-per-gpu={per_gpu}")
    elif (cpus := tasks_in(spread) * job.counts.get("cpus-per-task", 1) // tasks) > 1:
        options.append(f"--cpus-per-task={cpus}")
    return options


def all_ids(gpus: int) -> str:
    """The value of JAX_LOCAL_DEVICE_IDS that gives a process every GPU."""
    return ",".join(map(str, range(gpus)))


def keep_one_process(gpus: int, launcher: str) -> str:
    """Only initialize() reads the variable, so this suits any program."""
    return f"Add `export {IDS_VARIABLE}={all_ids(gpus)}` before the {launcher} line."


def no_srun_finding(nodes: int, tasks: int, rewrite: Rewrite) -> Finding:
    message = "Without srun, JAX does not detect Slurm and jax.distributed.initialize() raises. "
    if nodes > 1:
        message += f"One process runs, on the first of {nodes:,} nodes."
        fix = (
            f"Start the program with srun. {rewrite.task_per_gpu}\n"
            "Or keep the one process, and write --nodes=1 in place of --nodes and --ntasks."
        )
        return Finding("no-srun", "error", (), message, fix)
    message += "One process does not need it, and uses all the GPUs of its node."
    start = f"start it with srun, and make the call {ADAPTIVE_CALL}."
    if tasks == 1:
        fix = f"Nothing, unless the program calls initialize(): then {start}"
    else:
        message += f" Under srun, the {tasks:,} tasks of such a program would each train alone."
        fix = f"{rewrite.one_task}\nOnly if the program calls initialize(), also {start}"
    return Finding("no-srun", "note", (), message, fix)
