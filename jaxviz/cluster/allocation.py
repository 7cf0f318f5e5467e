"""How Slurm lays tasks and GPUs over nodes, what it refuses, and which GPUs each process takes."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import ceil
from typing import NamedTuple

from jaxviz import limits
from jaxviz.cluster import environment
from jaxviz.cluster.options import NODES, TASKS_OR_GPUS, TASKS_OR_GPUS_PER_NODE, Request
from jaxviz.cluster.shell import Budget, Expander
from jaxviz.text import count

# Only chooses which spread is drawn when the node count is open. No count rests on it.
_USUAL_GPUS = 8


class Share(NamedTuple):
    """One node's part of a job: its GPUs, how many of them the step gets, and its tasks."""

    gpus: int
    granted: int
    tasks: int


Spread = tuple[Share, ...]


def gpus_in(spread: Spread) -> int:
    return sum(share.gpus for share in spread)


def tasks_in(spread: Spread) -> int:
    return sum(share.tasks for share in spread)


class OpenQuestion(Exception):
    """The script does not say enough. The message says what is missing."""


class Refusal(Exception):
    """The launch would be turned down. The message says by whom, and why."""


def job_spreads(job: Request, hardware: int | None) -> list[Spread]:
    """The even spread first, then the extremes that the directives also allow."""
    if job.unknown:
        raise OpenQuestion(" ".join(dict.fromkeys(job.unknown)))
    asked = job.counts.get
    per_node, per_task, per_gpu = job.gpus_per_node, asked("gpus-per-task"), asked("ntasks-per-gpu")
    tasks, gpus, crowd = asked("ntasks"), asked("gpus"), asked("ntasks-per-node")
    if per_gpu and tasks and not (gpus or per_node):
        gpus = ceil(tasks / per_gpu)
    if not (per_node or per_task or gpus or (per_node := hardware)):
        raise OpenQuestion("The script asks for no GPUs, so their number is up to the cluster.")
    if gpus and not (tasks or crowd):
        tasks = gpus * per_gpu if per_gpu else ceil(gpus / per_task) if per_task else None
    if per_node and (per_gpu or per_task) and not (tasks or crowd):
        crowd = per_node * per_gpu if per_gpu else ceil(per_node / (per_task or 1))
    if tasks and per_task and not per_node:
        gpus = gpus or tasks * per_task
    room = hardware or TASKS_OR_GPUS_PER_NODE
    most_tasks = crowd or max(1, room // per_task if per_task else TASKS_OR_GPUS_PER_NODE)

    if (fewest := asked("nodes")) is not None:
        most = job.most_nodes or fewest
        sizes = [min(max(fewest, ceil((gpus or 1) / room)), most), most]
    elif gpus and per_node:
        sizes = [max(job.named_nodes, ceil(gpus / per_node))]
    elif tasks and crowd:
        sizes = [max(job.named_nodes, ceil(tasks / crowd))]
    elif job.named_nodes:
        sizes = [max(job.named_nodes, ceil((gpus or 1) / room))]
    elif gpus:
        usual = hardware or max(_USUAL_GPUS, per_task or 1)
        sizes = [ceil(gpus / usual), ceil(gpus / room), min(gpus, NODES)]
    elif tasks and per_node:
        usual = max(1, per_node // (per_task or 1))
        sizes = [ceil(tasks / usual), ceil(tasks / most_tasks), min(tasks, NODES)]
    else:
        sizes = [1]

    spreads = []
    for nodes in dict.fromkeys(min(size, tasks or size) for size in sizes):
        limits.require(nodes, NODES, "nodes", "Check the numbers.")
        for task_counts in _splits(tasks or nodes * (crowd or 1), nodes, most_tasks):
            if per_node:
                choices = [[per_node] * nodes]
            elif per_task:
                choices = [[per_task * number for number in task_counts]]
            elif per_gpu:
                choices = [[ceil(number / per_gpu) for number in task_counts]]
            else:
                choices = _splits(gpus or 0, nodes, room)
            spreads += [tuple(map(Share, each, each, task_counts)) for each in choices]
    require_possible(spreads[0], hardware)
    possible = [spread for spread in dict.fromkeys(spreads) if spread[0].gpus <= room]
    return [_as_held(spread, job, hardware) for spread in possible]


def _as_held(spread: Spread, job: Request, hardware: int | None) -> Spread:
    """--exclusive holds every GPU of a node, yet a step gets only those that were asked for."""
    shares = []
    for gpus, granted, tasks in spread:
        held = hardware if job.exclusive and hardware else gpus
        shares.append(Share(held, min(granted, job.counts.get("gpus-per-node", granted)), tasks))
    return tuple(shares)


def step_spreads(spreads: list[Spread], job: Request, step: Request) -> list[Spread]:
    """The same spreads as srun's own options leave them."""
    narrowed = [each for spread in spreads for each in _narrowed(spread, job, step)]
    require_possible(narrowed[0], None)
    return list(dict.fromkeys(narrowed))


def binding(job: Request, step: Request) -> str:
    """The --gpu-bind in force, which --gpus-per-task and --ntasks-per-gpu imply."""
    bind, counts = step.bind or job.bind, job.counts | step.counts
    if not bind and counts.get("gpus-per-task"):
        return f"per_task:{counts['gpus-per-task']}"
    if not bind and "ntasks-per-gpu" in counts:
        return f"single:{counts['ntasks-per-gpu']}"
    if re.fullmatch(r"|none|(per_task|single):[1-9]\d{0,5}|map_gpu:\d{1,6}(,\d{1,6})*", bind):
        return bind or "none"
    raise OpenQuestion(f"What --gpu-bind={bind[:40]} shows each task depends on the node.")


def require_settled_binding(spread: Spread, job: Request, step: Request) -> None:
    per_task = step.counts.get("gpus-per-task")
    if not per_task or "gpus-per-node" not in job.counts | step.counts:
        return
    if any(share.tasks == 1 and share.granted > per_task for share in spread):
        raise OpenQuestion(
            f"--gpus-per-task={per_task} disagrees with --gpus-per-node for a node's only task. "
            "Slurm 22.05 shows it all of the GPUs, and other versions may not."
        )


def visible(share: Share, bind: str) -> list[Sequence[int]]:
    """For each task on the node, the node's GPUs that it can see."""
    kind, _, value = bind.partition(":")
    granted, tasks = range(share.granted), range(share.tasks)
    if kind == "none" or not granted:
        return [granted] * share.tasks
    numbers = list(map(int, value.split(",")))
    if kind == "per_task":
        return [granted[task * numbers[0] : (task + 1) * numbers[0]] for task in tasks]
    if kind == "single":
        return [[task // numbers[0] % share.granted] for task in tasks]
    return [granted[numbers[task % len(numbers)] :][:1] for task in tasks]


def _narrowed(spread: Spread, job: Request, step: Request) -> list[Spread]:
    asked = step.counts.get
    tasks, crowd = asked("ntasks"), asked("ntasks-per-node")
    nodes = min(asked("nodes", len(spread)), tasks or len(spread))
    if asked("nodes", 1) > len(spread) and "nodes" in job.counts:
        raise OpenQuestion("srun asks for more nodes than the directives guarantee.")
    nodes = min(nodes, len(spread))
    inherited = [share.tasks for share in spread]
    if per_gpu := asked("ntasks-per-gpu"):
        raise OpenQuestion(
            f"What srun makes of --ntasks-per-gpu={per_gpu} varies with its version."
        )
    total = tasks or (nodes * crowd if crowd else sum(inherited[:nodes]))
    if not tasks and total != sum(inherited) and {"ntasks", "ntasks-per-node"} & job.counts.keys():
        if nodes < len(spread):
            raise OpenQuestion(
                f"srun's options suggest {count(total, 'task')}, but it inherits "
                f"SLURM_NTASKS={sum(inherited)} from the directives. Give it --ntasks too."
            )
        total, crowd = sum(inherited), None  # The inherited count beats srun's --ntasks-per-node.
    if nodes == len(spread) and total == sum(inherited) and not crowd:
        task_choices = [inherited]
    elif len(set(inherited[:nodes])) == 1:  # srun deals tasks evenly over nodes that are alike.
        task_choices = [even_split(total, nodes)]
    else:
        task_choices = _splits(total, nodes, crowd or TASKS_OR_GPUS_PER_NODE)
    gpus = [share.gpus for share in spread]
    granted = [share.granted for share in spread[:nodes]]
    if (per_node := step.gpus_per_node) is not None:
        if per_node > spread[0].gpus and job.exclusive:
            raise OpenQuestion("srun asks for more GPUs than the nodes are known to have.")
        granted = [min(number, per_node) for number in gpus[:nodes]]
    if (wanted := asked("gpus", sum(granted))) < sum(granted):
        granted = list(map(min, granted, even_split(wanted, nodes)))
    unused = [0] * (len(spread) - nodes)
    return [tuple(map(Share, gpus, granted + unused, each + unused)) for each in task_choices]


def even_split(total: int, nodes: int) -> list[int]:
    return [total // nodes + (node < total % nodes) for node in range(nodes)]


def _splits(total: int, nodes: int, most: int) -> list[list[int]]:
    """`total` split evenly, and with the first nodes as full as they can be."""
    even = even_split(total, nodes)
    if not nodes <= total <= nodes * most or most == 1:
        return [even]
    full, rest = divmod(total - nodes, most - 1)
    packed = ([most] * full + [1 + rest] + [1] * nodes)[:nodes]
    return [even] if packed == even else [even, packed]


def require_possible(spread: Spread, hardware: int | None) -> None:
    fix = "Check the numbers."
    for what, numbers in ("GPUs", [s.gpus for s in spread]), ("tasks", [s.tasks for s in spread]):
        limits.require(sum(numbers), TASKS_OR_GPUS, what, fix)
        limits.require(max(numbers), TASKS_OR_GPUS_PER_NODE, f"{what} on a node", fix)
    if hardware and spread[0].gpus > hardware:
        raise ValueError(
            f"The script needs {spread[0].gpus} GPUs on a node, but gpus_per_node={hardware}, "
            "so Slurm would refuse it. Ask for more nodes or fewer GPUs."
        )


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


# What a program passes as local_device_ids: ids, a function of its variables, or nothing.
Ids = Sequence[int] | Callable[[Mapping[str, str]], Sequence[int] | None] | None
_PER_TASK = re.compile(r"(?:[\d,]|\$\{\w+\}|\$\(\((?:[\w+*/%-]|\([\w+*/%-]+\))+\)\))+")


class Node(NamedTuple):
    """One node of a job. Its tasks are numbered from 0.

    Attributes:
        tasks: How many tasks it runs.
        owners: For each GPU, the tasks that take it.
        stranded: The tasks that ask for a GPU that they cannot see.
    """

    tasks: int
    owners: tuple[tuple[int, ...], ...]
    stranded: tuple[int, ...] = ()

    @property
    def used(self) -> int:
        """How many of its GPUs are taken."""
        return sum(map(bool, self.owners))


def ids_from(value: str) -> Ids:
    """The ids in a script's JAX_LOCAL_DEVICE_IDS, which may be worked out from the local rank."""

    def filled(local_rank: str) -> str:
        values = dict.fromkeys(("SLURM_LOCALID", environment.OPEN_MPI_RANK), local_rank)
        return Expander(values, False, Budget()).text(f'"{value}"')

    if "$" not in value:
        return environment.ids_in(value)
    if len(value) > 500 or not _PER_TASK.fullmatch(value) or "$" in filled("0"):
        raise OpenQuestion(f"{environment.IDS_VARIABLE} is known only when it runs.")
    return lambda environ: environment.ids_in(filled(environ["SLURM_LOCALID"]))


def nodes_of(spread: Spread, bind: str, ids: Ids) -> tuple[Node, ...]:
    @cache  # Thousands of nodes are of a few kinds.
    def node(share: Share) -> Node:
        owners: list[list[int]] = [[] for _ in range(share.gpus)]
        stranded = []
        for task, seen in enumerate(visible(share, bind)):
            environ = environment.task_variables(task, share.tasks, share.granted, seen)
            try:
                wanted = ids(environ) if callable(ids) else ids
            except ValueError:  # No GPU is left for this task.
                wanted = []
            wanted = [task] if wanted is None else wanted
            if not wanted or max(wanted) >= len(seen):
                stranded.append(task)
            for ordinal in wanted:
                if ordinal < len(seen):
                    owners[seen[ordinal]].append(task)
        return Node(share.tasks, tuple(map(tuple, owners)), tuple(stranded))

    return tuple(map(node, spread))
