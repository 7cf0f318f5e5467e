"""Predicting from an sbatch script which GPUs `jax.distributed.initialize` gives its processes."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxviz import limits
from jaxviz.checks.report import Report
from jaxviz.cluster import allocation, environment, findings, sbatch
from jaxviz.cluster.ownership import Ids, Node, nodes_of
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
    script = sbatch.read_script(script_text)
    notes = [findings.unclear(remark, "Nothing, if that is as meant.") for remark in script.remarks]
    try:
        spreads = allocation.job_spreads(script.job, gpus_per_node)
    except allocation.OpenQuestion as question:
        fix = "Write --gpus-per-node, or pass gpus_per_node=."
        notes.append(findings.unclear(str(question), _ASK_THE_JOB if script.job.unknown else fix))
        if script.step is None:
            sizes = script.job.counts
            tasks = sizes.get("ntasks", sizes.get("ntasks-per-node", 1))
            notes.append(findings.no_srun(sizes.get("nodes", 1), tasks, None))
        return LaunchReport(notes)
    allocated = _agreed(sum(share.gpus for share in spread) for spread in spreads)
    directives = findings.directives(spreads[0], script.job.gpu_type)
    if script.step is None:
        tasks = min(sum(share.tasks for share in spread) for spread in spreads)
        notes.append(findings.no_srun(min(map(len, spreads)), tasks, spreads[0][0].gpus))
        outcomes = list(map(_without_srun, spreads))
    else:
        try:
            spreads = allocation.step_spreads(spreads, script.job, script.step)
            bind = allocation.binding(script.job, script.step)
            if ids is None and re.search("[$`]", script.ids):
                name = environment.IDS_VARIABLE
                raise allocation.OpenQuestion(f"{name} is known only when the script runs.")
        except allocation.OpenQuestion as question:
            return LaunchReport([*notes, findings.unclear(str(question), _ASK_THE_JOB)], allocated)
        ids = environment.ids_in(script.ids) if ids is None else ids
        outcomes = [nodes_of(spread, bind, ids) for spread in spreads]
        faults = [findings.fault(nodes, ids) for nodes in outcomes]
        if (fault := faults[0]) is not None:
            if None in faults:
                fault = replace(fault, severity="warning", message=f"As drawn: {fault.message}")
            notes.append(replace(fault, fix=findings.fix(directives, spreads, bind, ids)))
    used = _agreed(sum(node.used for node in nodes) for nodes in outcomes)
    if allocated is None or used is None:
        notes.append(findings.uneven(spreads, outcomes, directives))
    return LaunchReport(notes, allocated, used, outcomes[0], exact=len(spreads) == 1)


def _without_srun(spread: allocation.Spread) -> tuple[Node, ...]:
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
