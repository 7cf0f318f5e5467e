"""`check_launch`: which GPUs `jax.distributed.initialize` gives the processes of an sbatch script.

The script is never run. slurm.py lays the job over nodes, and launchers.py finds the command that
starts the program. This file hands each task its GPUs, and words what is wrong with the outcome.
fixes.py writes the corrected options.
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from jaxviz import limits
from jaxviz.checks.report import Finding, Report
from jaxviz.cluster import environment, fixes, launchers, slurm
from jaxviz.cluster.environment import IDS_VARIABLE
from jaxviz.cluster.fixes import Rewrite
from jaxviz.cluster.launchers import JobStep
from jaxviz.cluster.shell import Budget, Expander
from jaxviz.cluster.slurm import TASKS_OR_GPUS_PER_NODE, Request, Share, Spread, gpus_in, tasks_in
from jaxviz.text import count, ranges

# Sentences that `jaxviz doctor` says too.
SLURM_DEFAULT = (
    "Under Slurm, jax.distributed.initialize() gives each process one GPU, [SLURM_LOCALID]."
)
MPIRUN_DEFAULT = (
    "Under mpirun, jax.distributed.initialize() gives each process one GPU, its local rank."
)
ONE_PROCESS = (
    "This job is one process, so it is fine if the program never calls initialize(): JAX then "
    "uses every GPU that it sees."
)
BOUND_GPUS = (
    "GPUs are bound to tasks. Where cgroups hide the other tasks' GPUs, NCCL can fail to reach "
    "them."
)
OPEN_MPI_5 = (
    "JAX detects Open MPI 5 only from version 0.11.2, and then needs mpi4py. Before that, "
    "jax.distributed.initialize() cannot tell the processes apart."
)
IDS_FROM_ZERO = "A process numbers the GPUs that it can see from 0."

_LOADS_OPEN_MPI_5 = re.compile(r"^[ \t]*(module|ml) [^#\n]*openmpi[/-]5\b", re.I | re.M)
_ASK_THE_JOB = (
    "Run `srun jaxviz doctor` in the job, to see what each task is given. If all is well, accept "
    'this with report.ignoring("launch-unclear").'
)

# What a program passes as local_device_ids: ids, a function of its variables, or nothing.
Ids = Sequence[int] | Callable[[Mapping[str, str]], Sequence[int] | None] | None
# Digits, commas, variables and arithmetic: ids that each task can work out from its rank.
_PER_TASK = re.compile(r"(?:[\d,]|\$\{\w+\}|\$\(\((?:[\w+*/%-]|\([\w+*/%-]+\))+\)\))+")


class JobNode(NamedTuple):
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


@dataclass(frozen=True, repr=False)
class LaunchReport(Report):
    """What `check_launch` predicts.

    Attributes:
        allocated: How many GPUs the job gets, or None where the script does not say.
        used: How many of them JAX uses, or None likewise.
        nodes: Which task takes which GPU on each node, as the figure draws it.
        exact: False if Slurm may also spread the job over nodes in another way.

    Example:
        >>> report = jv.check_launch("#SBATCH --nodes=2 --gres=gpu:4\\nsrun python train.py")
        >>> report.allocated, report.used, report.nodes[0].used
        (8, 2, 1)
    """

    allocated: int | None = None
    used: int | None = None
    nodes: tuple[JobNode, ...] = ()
    exact: bool = False

    @property
    def summary(self) -> str:
        """The two counts in a sentence."""
        if any(finding.code == "launch-refused" for finding in self.findings):
            return "The launch would be refused"
        if self.allocated is None:
            known = "" if self.used is None else f"JAX uses {count(self.used, 'GPU')}. "
            return f"{known}The script leaves open how many GPUs the job gets"
        if self.used is None:
            return f"The job gets {count(self.allocated, 'GPU')}; how many JAX uses is left open"
        return f"JAX uses {self.used:,} of {count(self.allocated, 'GPU')}"


def check_launch(
    script_text: str, gpus_per_node: int | None = None, local_device_ids: int | Ids = None
) -> LaunchReport:
    """Predict which GPUs a job uses, from the text of its sbatch script, which is never run.

    Args:
        script_text: The script itself, not its path. Without directives, srun's options make the
            job.
        gpus_per_node: How many GPUs the cluster's nodes have.
        local_device_ids: What the program passes to `jax.distributed.initialize`: ids, or the
            function `jv.local_device_ids` itself.

    Returns:
        A report that also counts the GPUs which the job gets and uses. It is not `ok` if the script
        leaves a count open.

    Example:
        >>> script = "#SBATCH --nodes=2 --gres=gpu:4\\nsrun python train.py"
        >>> jv.check_launch(script).summary
        'JAX uses 2 of 8 GPUs'
        >>> jv.check_launch(script, local_device_ids=[0, 1, 2, 3]).ok
        True
    """
    _require_arguments(script_text, gpus_per_node)
    ids = local_device_ids if callable(local_device_ids) else _as_ids(local_device_ids)
    script = slurm.read_script(script_text)
    report = _predict(script, gpus_per_node, ids)
    move = "If it is meant to count, move it above the first command, with no indent."
    remarks = [_unclear_note(remark, move) for remark in script.remarks]
    return replace(report, findings=[*report.findings, *remarks])


def _predict(script: slurm.Script, node_gpus: int | None, ids: Ids) -> LaunchReport:
    job, step = script.job, launchers.find_step(script.body, {}, defaults=True)
    makes_job = step.launcher == "srun" and not script.has_directives
    if makes_job:
        job, _ = launchers.job_and_step(step)
    elif not script.has_directives:  # What the script hides may be what asks for GPUs.
        job = Request(unknown=step.request.unknown)
    try:
        spreads = slurm.job_spreads(job, node_gpus)
    except slurm.OpenQuestion as question:
        return _uncounted_report(job, step, str(question))
    allocated = _if_all_agree(map(gpus_in, spreads))
    variables = {} if makes_job else _job_variables(job, spreads)
    step = launchers.find_step(script.body, variables, defaults=True)
    strict = launchers.find_step(script.body, variables, defaults=False)
    script_notes = _script_notes(script.body, step, strict)
    if makes_job:
        _, step = launchers.job_and_step(step)
    meant = _meant_spread(job, spreads[0] if step.launcher else min(spreads, key=len), node_gpus)
    rewrite = fixes.rewrite_script(job, meant, step.launcher, ids is not None or bool(step.ids))
    # Without a launcher on one node, the program is one process, and is to stay so.
    new_options = rewrite.task_per_gpu if step.launcher or len(meant) > 1 else rewrite.one_task
    try:
        slurm.require_accepted_job(job)
        placed = _launcher_spreads(spreads, job, step)
        if step.launcher:
            outcomes, notes = _judge(placed, job, step, ids, rewrite)
        else:
            nodes, tasks = min(map(len, spreads)), min(map(tasks_in, spreads))
            notes = [fixes.no_srun_finding(nodes, tasks, rewrite)]
            outcomes = list(map(_without_srun, spreads))
    except slurm.OpenQuestion as question:
        notes = [_undecided(str(question), _ASK_THE_JOB), *_dropped_nodes(job, step, rewrite)]
        return LaunchReport(notes, allocated)
    except slurm.Refusal as refusal:
        return LaunchReport([_refused_error(str(refusal), new_options)], allocated, 0)
    used = _if_all_agree(sum(node.used for node in nodes) for nodes in outcomes)
    if allocated is None or used is None:
        notes.append(_uneven_warning(placed, outcomes, new_options))
    notes = [*_dropped_nodes(job, step, rewrite), *notes, *script_notes]
    notes += _site_notes(job, step, spreads[0], placed[0], node_gpus, new_options)
    return LaunchReport(notes, allocated, used, outcomes[0], exact=len(placed) == 1)


def _uncounted_report(job: Request, step: JobStep, reason: str) -> LaunchReport:
    """What can still be said of a job whose GPUs cannot be counted."""
    fix = _ASK_THE_JOB
    if not job.unknown:
        try:
            slurm.require_accepted_job(job)
        except slurm.Refusal as refusal:
            fix = "Remove one of these options."
            return LaunchReport([_refused_error(str(refusal), fix)], used=0)
        place = "on the srun line" if job.command == "srun" else "in the directives"
        fix = f"Write --gpus-per-node {place}, or pass gpus_per_node=."
        if step.request.asks_for_gpus:
            reason = "Only srun asks for GPUs, and it cannot add any to the job of the directives."
    rewrite = fixes.rewrite_counts(None)
    notes = [_undecided(reason, fix), *_dropped_nodes(job, step, rewrite)]
    if not step.launcher and not step.request.unknown:
        nodes = job.counts.get("nodes", 1) - job.dropped_nodes
        tasks = job.counts.get("ntasks", job.counts.get("ntasks-per-node", 1))
        notes.append(fixes.no_srun_finding(nodes, tasks, rewrite))
    return LaunchReport(notes)


def _meant_spread(job: Request, given: Spread, node_gpus: int | None) -> Spread:
    """The job with the nodes that Slurm drops, which a fix must keep."""
    if not job.dropped_nodes:
        return given
    tasks = job.counts["ntasks"] + job.dropped_nodes
    meant = slurm.job_spreads(replace(job, counts=job.counts | {"ntasks": tasks}), node_gpus)[0]
    return meant if all(share.gpus for share in meant) else given


def _dropped_nodes(job: Request, step: JobStep, rewrite: Rewrite) -> list[Finding]:
    if not job.dropped_nodes:
        return []
    tasks = job.counts["ntasks"]
    message = (
        f"The script asks for {tasks + job.dropped_nodes:,} nodes and only {count(tasks, 'task')}, "
        f"so Slurm gives it {count(tasks, 'node')}."
    )
    start = "" if step.launcher else "Start the program with srun. "
    fix = f"{start}{rewrite.task_per_gpu}\nOr, if that is enough, write --nodes={tasks}."
    return [Finding("dropped-nodes", "warning", (), message, fix)]


def _job_variables(job: Request, spreads: list[Spread]) -> dict[str, str]:
    """What Slurm tells the script's body, as far as the directives settle it."""
    numbers: dict[str, int | None] = dict(job.counts)
    numbers["nodes"] = _if_all_agree(map(len, spreads))
    if "ntasks-per-node" in job.counts:
        numbers["ntasks"] = _if_all_agree(map(tasks_in, spreads))
    variables = {"SLURM_LOCALID": "0", "SLURM_PROCID": "0", "SLURM_EXPORT_ENV": job.export or "ALL"}
    for option, names in launchers.INHERITED.items():
        if numbers.get(option):
            variables |= dict.fromkeys(names, job.typed.get(option, str(numbers[option])))
    on_node = _if_all_agree(spread[0].gpus for spread in spreads)
    variables["SLURM_GPUS_ON_NODE"] = str(on_node or "${SLURM_GPUS_ON_NODE}")
    return variables | launchers.assignments(job.export.split(","))


def _launcher_spreads(spreads: list[Spread], job: Request, step: JobStep) -> list[Spread]:
    """The spreads as the launcher's own options leave them."""
    request = step.request
    if request.unknown:
        raise slurm.OpenQuestion(" ".join(dict.fromkeys(request.unknown)))
    if step.background and request.counts.items() - job.counts.items():
        raise slurm.OpenQuestion("It runs in the background, so others may share the GPUs.")
    if step.launcher == "srun":
        slurm.require_accepted_step(spreads, job, request)
        spreads = slurm.step_spreads(spreads, job, request)
        slurm.require_gpus_for_tasks(spreads, job, request)
    elif step.launcher == "mpirun":
        spreads = list(
            dict.fromkeys(launchers.placed_by_mpirun(spread, job, request) for spread in spreads)
        )
        slurm.require_possible(spreads[0], None)
    return spreads


def _judge(
    spreads: list[Spread], job: Request, step: JobStep, ids: Ids, rewrite: Rewrite
) -> tuple[list[tuple[JobNode, ...]], list[Finding]]:
    """Who takes which GPU in each spread, and what is wrong with that."""
    under_srun = step.launcher == "srun"
    bind = slurm.binding(job, step.request) if under_srun else "none"
    passed = ids is not None
    ids = ids if passed else _ids_from_script(step.ids)
    if under_srun and ids is not None:
        slurm.require_settled_binding(spreads[0], job, step.request)
    outcomes = [_assign_gpus(spread, bind, ids) for spread in spreads]
    bare = SLURM_DEFAULT if under_srun else MPIRUN_DEFAULT
    faults = [_first_fault(nodes, ids, bare) for nodes in outcomes]
    if (fault := faults[0]) is None:
        if not _hides_peers(spreads[0], bind):
            return outcomes, []
        return outcomes, [Finding("bound-gpus", "note", (), BOUND_GPUS, rewrite.task_per_gpu)]
    if None in faults:
        fault = replace(fault, severity="warning", message=f"As drawn: {fault.message}")
    sentences = [fault.message, *_causes(spreads[0], job, step, bind, ids)]
    fix = rewrite.task_per_gpu
    if not job.dropped_nodes:  # Ids would not bring those back.
        fix = _one_process_fix(spreads, step, bind, passed) or fix + _ids_option(spreads, bind)
    if ids is None and step.lost_ids:
        cause, remedy = _why_ids_are_lost(step)
        sentences.append(cause)
        if remedy and _would_mend(step.lost_ids, spreads[0], bind):
            fix = remedy
    return outcomes, [replace(fault, message=" ".join(sentences).strip(), fix=fix)]


def _ids_from_script(value: str) -> Ids:
    """The ids in a script's JAX_LOCAL_DEVICE_IDS, which may be worked out from the local rank."""

    def filled(local_rank: str) -> str:
        values = dict.fromkeys(("SLURM_LOCALID", environment.OPEN_MPI_RANK), local_rank)
        return Expander(values, False, Budget()).text(f'"{value}"')

    if "$" not in value:
        return environment.ids_in(value)
    if len(value) > 500 or not _PER_TASK.fullmatch(value) or "$" in filled("0"):
        raise slurm.OpenQuestion(f"{environment.IDS_VARIABLE} is known only when it runs.")
    return lambda environ: environment.ids_in(filled(environ["SLURM_LOCALID"]))


def _assign_gpus(spread: Spread, bind: str, ids: Ids) -> tuple[JobNode, ...]:
    """Which tasks take each GPU of each node."""

    @cache  # Thousands of nodes are of a few kinds.
    def node(share: Share) -> JobNode:
        owners: list[list[int]] = [[] for _ in range(share.gpus)]
        stranded = []
        for task, seen in enumerate(_gpus_seen(share, bind)):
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
        return JobNode(share.tasks, tuple(map(tuple, owners)), tuple(stranded))

    return tuple(map(node, spread))


def _gpus_seen(share: Share, bind: str) -> list[Sequence[int]]:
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


def _would_mend(ids: str, spread: Spread, bind: str) -> bool:
    """Whether all would be well if this value of JAX_LOCAL_DEVICE_IDS reached the tasks."""
    if not re.fullmatch(r"\d{1,3}(,\d{1,3}){,63}", ids):
        return False
    return _first_fault(_assign_gpus(spread, bind, environment.ids_in(ids)), None) is None


def _without_srun(spread: Spread) -> tuple[JobNode, ...]:
    """The script's body runs once, on the first node, and sees all of the GPUs there."""
    first, *others = spread
    return (JobNode(1, ((0,),) * first.gpus), *(JobNode(0, ((),) * share.gpus) for share in others))


def _if_all_agree(numbers: Iterable[int]) -> int | None:
    distinct = set(numbers)
    return distinct.pop() if len(distinct) == 1 else None


def _as_ids(ids: int | Sequence[int] | None) -> list[int] | None:
    if ids is None:
        return None
    problem = f"local_device_ids must be ids such as [0, 1], not {ids!r:.40}."
    ids = [ids] if isinstance(ids, int) else ids
    try:
        limits.require(len(ids), TASKS_OR_GPUS_PER_NODE, "ids", "List one node's GPUs.")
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
        limits.require(
            gpus_per_node, TASKS_OR_GPUS_PER_NODE, "GPUs on a node", "Check gpus_per_node."
        )


def _first_fault(nodes: tuple[JobNode, ...], ids: Ids, bare: str = SLURM_DEFAULT) -> Finding | None:
    """The first thing wrong. GPUs that are idle because a process failed are not a second fault."""
    reasons = [bare] if ids is None else []
    if isinstance(ids, Sequence):
        reasons.append(f"Every process asks for local device {ranges(ids)}.")
    if stranded := sum(len(node.stranded) for node in nodes):
        tasks = count(sum(node.tasks for node in nodes), "task")
        if reasons:
            reasons.append(IDS_FROM_ZERO)
        problem = f"{stranded:,} of {tasks} would not find the GPUs they ask for."
        return Finding("missing-gpu", "error", (), " ".join([problem, *reasons]), "")
    allocated, used = sum(len(node.owners) for node in nodes), sum(node.used for node in nodes)
    if shared := any(len(owners) > 1 for node in set(nodes) for owners in node.owners):
        reasons.insert(0, "Several processes would take the same GPU.")
    if used < allocated:
        problem = f"{allocated - used:,} of {count(allocated, 'GPU')} would sit idle."
        return Finding("idle-gpus", "warning", (), " ".join([problem, *reasons]), "")
    return Finding("missing-gpu", "warning", (), " ".join(reasons), "") if shared else None


def _causes(spread: Spread, job: Request, step: JobStep, bind: str, ids: Ids) -> list[str]:
    """What in the script leads to a fault, or excuses it."""
    first, asked, sentences = spread[0], step.request.counts, []
    if _hides_peers(spread, bind):
        sentences.append(f"{_binder(job, step.request)} hides each task's GPUs from the others.")
    if first.granted < first.gpus:
        holder = "--exclusive" if job.exclusive else "The job"
        sentences.append(f"{holder} holds {first.gpus} GPUs a node; the step gets {first.granted}.")
    if empty := sum(not share.tasks for share in spread):
        sentences.append(f"{step.launcher} starts no task on {empty:,} of {len(spread):,} nodes.")
    overruled = asked.get("ntasks-per-node", first.tasks) != first.tasks and "ntasks" not in asked
    if overruled and step.launcher == "srun":
        sentences.append("srun ignores its --ntasks-per-node for the directives' task count.")
    if ids is None and len(spread) == 1 and first.tasks == 1:
        sentences.append(ONE_PROCESS)
    return sentences


def _binder(job: Request, step: Request) -> str:
    """The option that binds GPUs to tasks."""
    if step.bind or job.bind:
        return "--gpu-bind"
    return "--gpus-per-task" if "gpus-per-task" in job.counts | step.counts else "--ntasks-per-gpu"


def _one_process_fix(spreads: list[Spread], step: JobStep, bind: str, passed: bool) -> str:
    """How a job's only process gets all of its GPUs, or "" if it is not such a job."""
    [first, *others], gpus = spreads, gpus_in(spreads[0])
    if others or tasks_in(first) > 1 or not _would_mend(fixes.all_ids(gpus), first, bind):
        return ""
    if passed:
        return f"Call {fixes.ADAPTIVE_CALL}."
    if step.ids or step.lost_ids:
        return f"Set {IDS_VARIABLE} to {fixes.all_ids(gpus)}. {_why_ids_are_lost(step)[1]}".strip()
    let_through = " Give srun --export=ALL." if step.request.export else ""
    return fixes.keep_one_process(gpus, step.launcher) + let_through


def _ids_option(spreads: list[Spread], bind: str) -> str:
    """The call that mends the job as it is, if one does."""
    if _hides_peers(spreads[0], bind) or _first_fault(
        _assign_gpus(spreads[0], bind, environment.local_device_ids), None
    ):
        return ""
    call = fixes.ADAPTIVE_CALL
    plain = list(range(spreads[0][0].gpus // spreads[0][0].tasks))
    if len(plain) <= 16 and not any(
        _first_fault(_assign_gpus(each, bind, plain), None) for each in spreads
    ):
        call = f"jax.distributed.initialize(local_device_ids={plain})"
    return f"\nOr keep the script and call {call}."


def _hides_peers(spread: Spread, bind: str) -> bool:
    return bind != "none" and any(share.tasks > 1 and share.granted > 1 for share in spread)


def _why_ids_are_lost(step: JobStep) -> tuple[str, str]:
    """Why the script's JAX_LOCAL_DEVICE_IDS does not arrive, and the remedy."""
    reasons, remedies = [], []
    if step.lost_ids and not step.exported:
        reasons.append(f"{IDS_VARIABLE} is set but not exported, so no task gets it.")
        remedies.append(f"Add `export {IDS_VARIABLE}` before the {step.launcher} line.")
    if step.lost_ids and step.request.export:
        reasons.append(f"--export keeps {IDS_VARIABLE} from the tasks.")
        remedies.append("Give srun --export=ALL.")
    return " ".join(reasons), " ".join(remedies)


def _uneven_warning(
    spreads: list[Spread], outcomes: list[tuple[JobNode, ...]], fix: str
) -> Finding:
    what = "tasks and GPUs are spread over the nodes, and Slurm need not spread them evenly"
    if len(set(map(len, spreads))) > 1:
        what = "many nodes the job gets"
    message = f"The script leaves open how {what}."
    if any(node.stranded for nodes in outcomes for node in nodes):
        message += " A task may then find no GPU."
    return _undecided(message, fix)


def _refused_error(message: str, fix: str) -> Finding:
    return Finding("launch-refused", "error", (), message, fix)


def _undecided(message: str, fix: str) -> Finding:
    """A count is open, so the launch has not been shown to be ok."""
    return Finding("launch-unclear", "warning", (), message, fix)


def _unclear_note(message: str, fix: str = "Nothing, if that is as meant.") -> Finding:
    return Finding("launch-unclear", "note", (), message, fix)


def _assumed_note(message: str, fix: str = "Nothing, if that is so.") -> Finding:
    return Finding("launch-assumed", "note", (), message, fix)


def _script_notes(body: str, step: JobStep, without_defaults: JobStep) -> list[Finding]:
    notes = list(map(_unclear_note, step.assumptions))
    if (step.request, step.ids) != (without_defaults.request, without_defaults.ids):
        message = "The counts hold for the script's defaults, which arguments or variables replace."
        notes.append(_assumed_note(message))
    if step.launcher != "mpirun":
        return notes
    if _LOADS_OPEN_MPI_5.search(body):
        message = f"The script loads Open MPI 5. {OPEN_MPI_5}"
        return [*notes, Finding("mpi-undetected", "warning", (), message, fixes.USE_MPI4PY)]
    message = f"mpirun is taken to be Open MPI 4. {OPEN_MPI_5}"
    return [*notes, _assumed_note(message, "Run `mpirun jaxviz doctor` in the job to be sure.")]


def _site_notes(
    job: Request,
    step: JobStep,
    held: Spread,
    placed: Spread,
    node_gpus: int | None,
    new_options: str,
) -> list[Finding]:
    """`held` is the job as the directives ask for it, and `placed` as the step lays it out."""
    if job.exclusive and not node_gpus:
        gpus = count(held[0].gpus, "GPU")
        message = f"--exclusive holds every GPU of a node, and a node is taken to have {gpus}."
        return [_assumed_note(message, "If it has more, pass gpus_per_node=.")]
    if job.exclusive or step.launcher != "srun" or job.overcommit or step.request.overcommit:
        return []
    each = job.counts.get("cpus-per-task", 1)
    cpus = each * tasks_in(held)
    cpus = max(cpus, job.counts.get("cpus-per-gpu", 0) * gpus_in(held))
    needed = step.request.counts.get("cpus-per-task", each) * tasks_in(placed)
    if needed <= cpus:
        return []
    message = (
        f"srun needs {needed:,} CPUs and the directives ask for {cpus:,}. It is refused unless "
        "the cluster gives more by itself, as one that allocates whole nodes does."
    )
    return [_assumed_note(message, new_options)]
