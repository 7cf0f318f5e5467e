"""Which GPUs the processes of a Slurm job get from `jax.distributed.initialize`."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from jaxviz import limits
from jaxviz.checks.report import Finding, Report, Severity
from jaxviz.cluster import allocation, environment, sbatch
from jaxviz.cluster.allocation import OpenQuestion, Share, Spread
from jaxviz.text import count, ranges

Chooser = Callable[[Mapping[str, str]], Sequence[int] | None]

_ADAPTIVE_CALL = "jax.distributed.initialize(local_device_ids=jv.local_device_ids())"
_BARE = "Under Slurm, jax.distributed.initialize() gives each process one GPU, [SLURM_LOCALID]."
_ASK_THE_JOB = "Run `srun jaxviz doctor` in the job, to see what each task is given."
_FROM_ZERO = "A process numbers the GPUs that it can see from 0."


class Node(NamedTuple):
    """Tasks go by their id on the node. `owners` lists the tasks that take each GPU."""

    tasks: int
    owners: tuple[tuple[int, ...], ...]
    stranded: tuple[int, ...] = ()

    @property
    def used(self) -> int:
        return sum(map(bool, self.owners))


@dataclass(frozen=True, repr=False)
class LaunchReport(Report):
    """Findings, and how many GPUs the job is given and uses: None where the script does not say.

    `nodes` is what the figure draws. Unless `exact`, Slurm may also lay the job out otherwise.
    """

    allocated: int | None = None
    used: int | None = None
    nodes: tuple[Node, ...] = ()
    exact: bool = False

    @property
    def summary(self) -> str:
        if self.allocated is None:
            known = "" if self.used is None else f"JAX uses {count(self.used, 'GPU')}. "
            return f"{known}The script leaves open how many GPUs the job gets"
        if self.used is None:
            return f"The job gets {count(self.allocated, 'GPU')}; how many JAX uses is left open"
        return f"JAX uses {self.used:,} of {count(self.allocated, 'GPU')}"


def check_launch(
    script_text: str,
    gpus_per_node: int | None = None,
    local_device_ids: int | Sequence[int] | Chooser | None = None,
) -> LaunchReport:
    """Predict which GPUs a job uses, from the text of its sbatch script, which is never run.

    `gpus_per_node` is how many GPUs the cluster's nodes have. `local_device_ids` is what the
    program passes to `jax.distributed.initialize`: ids, or `jv.local_device_ids` uncalled.
    """
    _require_arguments(script_text, gpus_per_node)
    ids = local_device_ids if callable(local_device_ids) else _as_ids(local_device_ids)
    script = sbatch.read_script(script_text)
    notes = [_open(remark, "Nothing, if that is as meant.") for remark in script.remarks]
    try:
        spreads = allocation.job_spreads(script.job, gpus_per_node)
    except OpenQuestion as question:
        fix = (
            _ASK_THE_JOB if script.job.unknown else "Write --gpus-per-node, or pass gpus_per_node=."
        )
        notes.append(_open(str(question), fix))
        if script.step is None:
            sizes = script.job.counts
            tasks = sizes.get("ntasks", sizes.get("ntasks-per-node", 1))
            notes.append(_no_srun(sizes.get("nodes", 1), tasks, None))
        return LaunchReport(notes)
    allocated = _agreed(sum(share.gpus for share in spread) for spread in spreads)
    if script.step is None:
        return _without_srun(spreads, allocated, notes)
    try:
        spreads = allocation.step_spreads(spreads, script.job, script.step)
        bind = allocation.binding(script.job, script.step)
        if ids is None and re.search("[$`]", script.ids):
            raise OpenQuestion(f"{sbatch.IDS_VARIABLE} is known only when the script runs.")
    except OpenQuestion as question:
        return LaunchReport([*notes, _open(str(question), _ASK_THE_JOB)], allocated)
    ids = _ids_in(script.ids) if ids is None else ids

    outcomes = _outcomes(spreads, bind, ids)
    used = _agreed(sum(node.used for node in nodes) for nodes in outcomes)
    faults = [_fault(nodes, ids) for nodes in outcomes]
    directives = _directives(spreads[0], script.job.gpu_type)
    if (fault := faults[0]) is not None:
        if None in faults:
            fault = replace(fault, severity="warning", message=f"As drawn: {fault.message}")
        notes.append(replace(fault, fix=_fix(directives, spreads, bind, ids)))
    if allocated is None or used is None:
        notes.append(_uneven(spreads, outcomes, directives))
    return LaunchReport(notes, allocated, used, outcomes[0], exact=len(spreads) == 1)


def check_environment(environ: Mapping[str, str]) -> Report:
    """What a bare `jax.distributed.initialize()` would do in the process with these variables."""
    if "SLURM_JOB_ID" not in environ or environment.OPEN_MPI_RANK in environ:
        return Report()
    seen = environment.visible_gpus(environ)
    if "SLURM_STEP_NODELIST" not in environ:
        nodes = environ.get("SLURM_JOB_NUM_NODES", environ.get("SLURM_NNODES", "1"))
        return Report([_no_srun(int(nodes), int(environ.get("SLURM_NTASKS", "1")), seen)])
    if not seen:
        return Report()  # A job on CPUs or TPUs, or GPUs that Slurm does not manage.
    task, tasks = environment.local_task(environ)
    chosen = _ids_in(environ.get(sbatch.IDS_VARIABLE, ""))
    ids = set(chosen or [task])
    cause = f"{sbatch.IDS_VARIABLE} names {ranges(chosen)}." if chosen else _BARE
    on_node = int(environ.get("SLURM_GPUS_ON_NODE", seen))
    try:
        right = environment.local_device_ids(environ) or []
        fix = f"Call {_ADAPTIVE_CALL}, which is {right} in this process."
    except ValueError:
        right = []
        fix = "Give --ntasks-per-node and --gpus-per-node the same number, and bind no GPUs."
    facts = (
        f"This process is one of {count(tasks, 'task')} on its node and sees {count(seen, 'GPU')}"
    )
    if max(ids) >= seen:
        message = f"{facts}, but asks for GPU {max(ids)}. {cause} {_FROM_ZERO}"
        return Report([Finding("missing-gpu", "error", (), message, fix)])
    if "SLURM_GPUS_ON_NODE" in environ and len(ids) * tasks > on_node:
        message = f"{facts}. The node's {count(on_node, 'GPU')} cannot give each task {len(ids)}."
        return Report([Finding("missing-gpu", "warning", (), f"{message} {cause}", fix)])
    if len(ids) < len(right):
        message = f"{facts}. It would use {len(ids)} where {len(right)} are its share. {cause}"
        return Report([Finding("idle-gpus", "warning", (), message, fix)])
    return Report()


def _outcomes(
    spreads: list[Spread], bind: str, ids: Sequence[int] | Chooser | None
) -> list[tuple[Node, ...]]:
    @cache  # Thousands of nodes are of a few kinds.
    def node(share: Share) -> Node:
        owners: list[list[int]] = [[] for _ in range(share.gpus)]
        stranded = []
        for task, seen in enumerate(allocation.visible(share, bind)):
            wanted = _choice(ids, share, task, seen) if callable(ids) else ids
            wanted = [task] if wanted is None else wanted
            if not wanted or max(wanted) >= len(seen):
                stranded.append(task)
            for ordinal in wanted:
                if ordinal < len(seen):
                    owners[seen[ordinal]].append(task)
        return Node(share.tasks, tuple(map(tuple, owners)), tuple(stranded))

    return [tuple(map(node, spread)) for spread in spreads]


def _choice(choose: Chooser, share: Share, task: int, seen: Sequence[int]) -> Sequence[int] | None:
    environ = environment.task_variables(task, share.tasks, share.granted, seen)
    try:
        return choose(environ)
    except ValueError:  # No GPU is left for this task.
        return []


def _fault(nodes: tuple[Node, ...], ids: Sequence[int] | Chooser | None) -> Finding | None:
    """The first thing wrong. GPUs that are idle because a process failed are not a second fault."""
    cause = _BARE if ids is None else ""
    if isinstance(ids, Sequence):
        cause = f"Every process asks for local device {ranges(ids)}."
    kinds = set(nodes)
    if stranded := sum(len(node.stranded) for node in nodes):
        message = (
            f"{stranded:,} of {count(sum(node.tasks for node in nodes), 'task')} would not find "
            f"the GPUs they ask for. {cause and f'{cause} {_FROM_ZERO}'}"
        )
        return Finding("missing-gpu", "error", (), message.strip(), "")
    allocated, used = sum(len(node.owners) for node in nodes), sum(node.used for node in nodes)
    shared = any(len(owners) > 1 for node in kinds for owners in node.owners)
    clash = "Several processes would take the same GPU. " if shared else ""
    if used < allocated:
        message = (
            f"{allocated - used:,} of {count(allocated, 'GPU')} would sit idle. {clash}{cause}"
        )
        return Finding("idle-gpus", "warning", (), message.strip(), "")
    return Finding("missing-gpu", "warning", (), (clash + cause).strip(), "") if shared else None


def _directives(spread: Spread, gpu_type: str) -> str:
    gpus = -(-sum(share.gpus for share in spread) // len(spread))
    return (
        f"#SBATCH --nodes={len(spread)}\n#SBATCH --ntasks-per-node={gpus}\n"
        f"#SBATCH --gpus-per-node={gpu_type and gpu_type + ':'}{gpus}"
    )


def _fix(directives: str, spreads: list[Spread], bind: str, ids: object) -> str:
    without = "" if ids is None else f", without local_device_ids or {sbatch.IDS_VARIABLE}"
    fix = (
        f"Run one task for each GPU and call jax.distributed.initialize(){without}. Use these "
        f"in place of the other task and GPU options, srun's included:\n{directives}"
    )
    if _fault(_outcomes(spreads[:1], bind, environment.local_device_ids)[0], None):
        return fix
    call = _ADAPTIVE_CALL
    plain = list(range(spreads[0][0].gpus // spreads[0][0].tasks))
    if len(plain) <= 16 and not any(_fault(n, None) for n in _outcomes(spreads, bind, plain)):
        call = f"jax.distributed.initialize(local_device_ids={plain})"
    return f"{fix}\nOr keep the script and call {call}."


def _uneven(spreads: list[Spread], outcomes: list[tuple[Node, ...]], directives: str) -> Finding:
    what = "tasks and GPUs are spread over the nodes, and Slurm need not spread them evenly"
    if len(set(map(len, spreads))) > 1:
        what = "many nodes the job gets"
    risk = any(node.stranded for nodes in outcomes for node in nodes)
    message = f"The script leaves open how {what}."
    message += " A task may then find no GPU." if risk else ""
    return _open(message, f"Say what each node gets, for example:\n{directives}")


def _without_srun(
    spreads: list[Spread], allocated: int | None, notes: list[Finding]
) -> LaunchReport:
    """The script's body runs once, on the first node, and sees all of the GPUs there."""
    first, *others = spread = spreads[0]
    nodes = (Node(1, ((0,),) * first.gpus), *(Node(0, ((),) * share.gpus) for share in others))
    used = _agreed(each[0].gpus for each in spreads)
    fewest = min(map(len, spreads))
    tasks = min(sum(share.tasks for share in each) for each in spreads)
    notes.append(_no_srun(fewest, tasks, first.gpus))
    if allocated is None or used is None:
        notes.append(_uneven(spreads, [], _directives(spread, "")))
    return LaunchReport(notes, allocated, used, nodes, exact=len(spreads) == 1)


def _no_srun(nodes: int, tasks: int, gpus: int | None) -> Finding:
    message = "Without srun, JAX does not detect Slurm and jax.distributed.initialize() raises. "
    fix = "Start the program with srun, as in `srun python train.py`."
    severity: Severity
    if nodes > 1:
        severity = "error"
        message += f"One process runs, on the first of {nodes:,} nodes."
    elif tasks > 1 and (gpus or 0) > 1:
        severity = "warning"
        message += f"One process runs, though {tasks:,} tasks were asked for."
    else:
        severity = "note"
        message += "One process does not need it, and uses all the GPUs of its node."
        fix = "Nothing, unless the program calls initialize(): then start it with srun."
    return Finding("no-srun", severity, (), message, fix)


def _open(message: str, fix: str) -> Finding:
    return Finding("launch-unclear", "note", (), message, fix)


def _agreed(numbers: Iterable[int]) -> int | None:
    distinct = set(numbers)
    return distinct.pop() if len(distinct) == 1 else None


def _ids_in(value: str) -> list[int] | None:
    if value and not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", value):
        raise ValueError(f"{sbatch.IDS_VARIABLE} must be ids such as 0,1, not {value[:40]!r}.")
    return _as_ids(list(map(int, value.split(",")))) if value else None


def _as_ids(ids: int | Sequence[int] | None) -> list[int] | None:
    if ids is None:
        return None
    problem = f"local_device_ids must be ids such as [0, 1], not {ids!r:.40}."
    ids = [ids] if isinstance(ids, int) else ids
    try:
        limits.require(len(ids), sbatch.TASKS_OR_GPUS_PER_NODE, "ids", "List one node's GPUs.")
        numbers = sorted(set(map(operator.index, ids)))
    except TypeError:
        raise TypeError(problem) from None
    if not numbers or numbers[0] < 0:
        raise ValueError(problem)
    return numbers


def _require_arguments(script_text: object, gpus_per_node: int | None) -> None:
    hint = "Pass the script's text, as in jv.check_launch(Path('job.sh').read_text())."
    if not isinstance(script_text, str):
        raise TypeError(f"script_text is a {type(script_text).__name__}. {hint}")
    if len(script_text.split(maxsplit=1)) < 2:
        raise ValueError(f"{script_text[:40]!r} is not an sbatch script. {hint}")
    if gpus_per_node is not None:
        limits.require_positive(gpus_per_node, "gpus_per_node")
        most = sbatch.TASKS_OR_GPUS_PER_NODE
        limits.require(gpus_per_node, most, "GPUs on a node", "Check gpus_per_node.")
