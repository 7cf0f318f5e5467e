"""Options that sbatch or srun turns down, whatever the cluster."""

from jaxviz.cluster.allocation import Refusal, Spread, gpus_in, tasks_in
from jaxviz.cluster.options import Request
from jaxviz.text import count

_EXCLUSIVE_PAIRS = (
    ("ntasks-per-gpu", "ntasks-per-node"),
    ("ntasks-per-gpu", "gpus-per-task"),
)
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")


def require_accepted_job(job: Request) -> None:
    _require_consistent("sbatch", job.counts, set(job.typed))
    if {"cpus-per-gpu", "cpus-per-task"} <= job.counts.keys():
        raise Refusal("sbatch refuses --cpus-per-gpu together with --cpus-per-task.")
    asked = job.counts.get
    tasks = asked("ntasks") or asked("nodes", 0) * asked("ntasks-per-node", 1)
    gpus, per_task = asked("gpus"), asked("gpus-per-task")
    fixed_size = job.most_nodes == asked("nodes")
    if gpus and per_task and tasks and fixed_size and tasks * per_task != gpus:
        raise Refusal(
            f"sbatch refuses --gpus={gpus} with --gpus-per-task={per_task} and "
            f"{count(tasks, 'task')}."
        )
    per_node, tasks_per_node = job.gpus_per_node, asked("ntasks-per-node")
    if per_node and per_task and tasks_per_node and tasks_per_node * per_task != per_node:
        raise Refusal(
            f"sbatch refuses {count(per_node, 'GPU')} a node with --gpus-per-task={per_task} and "
            f"--ntasks-per-node={tasks_per_node}."
        )


def require_accepted_step(spreads: list[Spread], job: Request, step: Request) -> None:
    """srun inherits each option that it is not given, except --gres."""
    inherited = job.counts.keys() - step.counts.keys() - {"gres"}
    counts = {name: job.counts[name] for name in inherited} | step.counts
    _require_consistent("srun", counts, set(step.typed) | (inherited & job.typed.keys()))
    nodes = max(map(len, spreads))
    if step.counts.get("nodes", 1) > nodes:
        raise Refusal(f"srun asks for {step.counts['nodes']:,} nodes, and the job has {nodes:,}.")
    asked = counts.get("gres", counts.get("gpus-per-node", 0))
    held = max(spread[0].gpus for spread in spreads)
    if asked > held and not job.exclusive:
        raise Refusal(f"srun asks for {asked} GPUs on a node, and the job has {held}.")
    held = max(map(gpus_in, spreads))
    if step.counts.get("gpus", 0) > held and not job.exclusive:
        raise Refusal(f"srun asks for {step.counts['gpus']:,} GPUs, and the job has {held:,}.")


def require_gpus_for_tasks(placed: list[Spread], job: Request, step: Request) -> None:
    """`placed` holds the step's own tasks."""
    per_task = (job.counts | step.counts).get("gpus-per-task", 0)
    tasks = min(map(tasks_in, placed))
    held = max(map(gpus_in, placed))
    if tasks * per_task > held and not job.exclusive:
        raise Refusal(
            f"srun asks for {count(tasks, 'task')} with --gpus-per-task={per_task}, and the job "
            f"has {count(held, 'GPU')}."
        )


def _require_consistent(command: str, counts: dict[str, int], typed: set[str]) -> None:
    source = " It inherits the directives' options." if command == "srun" else ""
    for first, second in _EXCLUSIVE_PAIRS:
        if first in counts and second in counts:
            raise Refusal(f"{command} refuses --{first} together with --{second}.{source}")
    plain = [name for name in _GPU_OPTIONS if counts.get(name) and name not in typed]
    if typed and plain:
        raise Refusal(
            f"{command} refuses --{min(typed)}, which names a GPU model, together with "
            f"--{plain[0]}, which does not.{source}"
        )
