"""Predicting from an sbatch script which GPUs `jax.distributed.initialize` gives its processes."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxviz import limits
from jaxviz.checks.report import Finding, Report
from jaxviz.cluster import allocation, environment, findings, launchers, options
from jaxviz.cluster.allocation import Ids, Node, Spread, gpus_in, nodes_of, tasks_in
from jaxviz.cluster.options import TASKS_OR_GPUS_PER_NODE, Request
from jaxviz.text import count

_ASK_THE_JOB = "Run `srun jaxviz doctor` in the job, to see what each task is given."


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
    nodes: tuple[Node, ...] = ()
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
        script_text: The script itself, not its path.
        gpus_per_node: How many GPUs the cluster's nodes have.
        local_device_ids: What the program passes to `jax.distributed.initialize`: ids, or the
            function `jv.local_device_ids` itself.

    Returns:
        A report that also counts the GPUs which the job gets and uses.

    Example:
        >>> script = "#SBATCH --nodes=2 --gres=gpu:4\\nsrun python train.py"
        >>> jv.check_launch(script).summary
        'JAX uses 2 of 8 GPUs'
        >>> jv.check_launch(script, local_device_ids=[0, 1, 2, 3]).ok
        True
    """
    _require_arguments(script_text, gpus_per_node)
    ids = local_device_ids if callable(local_device_ids) else _as_ids(local_device_ids)
    script = options.read_script(script_text)
    report = _predict(script, gpus_per_node, ids)
    return replace(report, findings=[*report.findings, *map(findings.unclear, script.remarks)])


def _predict(script: options.Script, hardware: int | None, ids: Ids) -> LaunchReport:
    job = script.job
    try:
        spreads = allocation.job_spreads(job, hardware)
    except allocation.OpenQuestion as question:
        return _uncounted(script, str(question))
    allocated = _agreed(map(gpus_in, spreads))
    variables = _job_variables(job, spreads)
    step = launchers.find_step(script.body, variables, defaults=True)
    directives = findings.directives(spreads[0], job)
    replacement = findings.replacing(directives, step.launcher)
    try:
        allocation.require_accepted_job(job)
        placed = _place(spreads, job, step)
        if step.launcher:
            outcomes, notes = _judge(placed, job, step, ids, replacement)
        else:
            tasks = min(map(tasks_in, spreads))
            notes = [findings.no_srun(min(map(len, spreads)), tasks, spreads[0][0].gpus)]
            outcomes = list(map(_without_srun, spreads))
    except allocation.OpenQuestion as question:
        return LaunchReport([findings.unclear(str(question), _ASK_THE_JOB)], allocated)
    except allocation.Refusal as refusal:
        return LaunchReport([findings.refused(str(refusal), replacement)], allocated, 0)
    used = _agreed(sum(node.used for node in nodes) for nodes in outcomes)
    if allocated is None or used is None:
        notes.append(findings.uneven(placed, outcomes, directives))
    strict = launchers.find_step(script.body, variables, defaults=False)
    notes += findings.about_the_script(script.body, step, strict)
    notes += findings.about_the_site(job, step, spreads[0], placed[0], hardware, replacement)
    return LaunchReport(notes, allocated, used, outcomes[0], exact=len(placed) == 1)


def _uncounted(script: options.Script, reason: str) -> LaunchReport:
    """What can still be said of a job whose GPUs cannot be counted."""
    job = script.job
    if job.unknown:
        notes = [findings.unclear(reason, _ASK_THE_JOB)]
    else:
        try:
            allocation.require_accepted_job(job)
        except allocation.Refusal as refusal:
            return LaunchReport([findings.refused(str(refusal), "Remove one of them.")], used=0)
        notes = [findings.unclear(reason, "Write --gpus-per-node, or pass gpus_per_node=.")]
    step = launchers.find_step(script.body, {}, defaults=True)
    if not step.launcher and not step.request.unknown:
        tasks = job.counts.get("ntasks", job.counts.get("ntasks-per-node", 1))
        notes.append(findings.no_srun(job.counts.get("nodes", 1), tasks, None))
    return LaunchReport(notes)


def _job_variables(job: Request, spreads: list[Spread]) -> dict[str, str]:
    """What Slurm tells the script's body, as far as the directives settle it."""
    numbers: dict[str, int | None] = dict(job.counts)
    numbers["nodes"] = _agreed(map(len, spreads))
    if "ntasks-per-node" in job.counts:
        numbers["ntasks"] = _agreed(map(tasks_in, spreads))
    variables = {"SLURM_LOCALID": "0", "SLURM_PROCID": "0", "SLURM_EXPORT_ENV": job.export or "ALL"}
    for option, names in launchers.INHERITED.items():
        if numbers.get(option):
            variables |= dict.fromkeys(names, job.typed.get(option, str(numbers[option])))
    on_node = _agreed(spread[0].gpus for spread in spreads)
    variables["SLURM_GPUS_ON_NODE"] = str(on_node or "${SLURM_GPUS_ON_NODE}")
    return variables | launchers.assignments(job.export.split(","))


def _place(spreads: list[Spread], job: Request, step: launchers.JobStep) -> list[Spread]:
    """The spreads as the launcher's own options leave them."""
    request = step.request
    if request.unknown:
        raise allocation.OpenQuestion(" ".join(dict.fromkeys(request.unknown)))
    if step.background and request.counts.items() - job.counts.items():
        raise allocation.OpenQuestion("It runs in the background, so others may share the GPUs.")
    if step.launcher == "srun":
        allocation.require_accepted_step(spreads, job, request)
        spreads = allocation.step_spreads(spreads, job, request)
        allocation.require_gpus_for_tasks(spreads, job, request)
    elif step.launcher == "mpirun":
        spreads = list(
            dict.fromkeys(launchers.placed_by_mpirun(spread, job, request) for spread in spreads)
        )
        allocation.require_possible(spreads[0], None)
    return spreads


def _judge(
    spreads: list[Spread], job: Request, step: launchers.JobStep, ids: Ids, replacement: str
) -> tuple[list[tuple[Node, ...]], list[Finding]]:
    """Who takes which GPU in each spread, and what is wrong with that."""
    under_srun = step.launcher == "srun"
    bind = allocation.binding(job, step.request) if under_srun else "none"
    ids = allocation.ids_from(step.ids) if ids is None else ids
    if under_srun and ids is not None:
        allocation.require_settled_binding(spreads[0], job, step.request)
    outcomes = [nodes_of(spread, bind, ids) for spread in spreads]
    bare = findings.BARE if under_srun else findings.BARE_MPI
    faults = [findings.fault(nodes, ids, bare) for nodes in outcomes]
    if (fault := faults[0]) is None:
        if not findings.hides_peers(spreads[0], bind):
            return outcomes, []
        fix = findings.fix(replacement, spreads, bind, ids)
        return outcomes, [Finding("bound-gpus", "note", (), findings.BOUND, fix)]
    if None in faults:
        fault = replace(fault, severity="warning", message=f"As drawn: {fault.message}")
    sentences = [fault.message, *findings.causes(spreads[0], job, step, bind, ids)]
    fix = findings.fix(replacement, spreads, bind, ids)
    if ids is None and step.lost_ids:
        cause, remedy = findings.lost_ids(step)
        sentences.append(cause)
        if remedy and _would_mend(step.lost_ids, spreads[0], bind):
            fix = remedy
    return outcomes, [replace(fault, message=" ".join(sentences).strip(), fix=fix)]


def _would_mend(ids: str, spread: Spread, bind: str) -> bool:
    """Whether all would be well if this value of JAX_LOCAL_DEVICE_IDS reached the tasks."""
    if not re.fullmatch(r"\d{1,3}(,\d{1,3}){,63}", ids):
        return False
    return findings.fault(nodes_of(spread, bind, environment.ids_in(ids)), None) is None


def _without_srun(spread: Spread) -> tuple[Node, ...]:
    """The script's body runs once, on the first node, and sees all of the GPUs there."""
    first, *others = spread
    return (Node(1, ((0,),) * first.gpus), *(Node(0, ((),) * share.gpus) for share in others))


def _agreed(numbers: Iterable[int]) -> int | None:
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
