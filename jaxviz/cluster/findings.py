"""What is wrong with a launch, and how to mend it, in words."""

from collections.abc import Sequence
from math import ceil

from jaxviz.checks.report import Finding
from jaxviz.cluster.allocation import Spread
from jaxviz.cluster.environment import IDS_VARIABLE, local_device_ids
from jaxviz.cluster.ownership import Ids, Node, nodes_of
from jaxviz.text import count, ranges

ADAPTIVE_CALL = "jax.distributed.initialize(local_device_ids=jv.local_device_ids())"
BARE = "Under Slurm, jax.distributed.initialize() gives each process one GPU, [SLURM_LOCALID]."
FROM_ZERO = "A process numbers the GPUs that it can see from 0."


def fault(nodes: tuple[Node, ...], ids: Ids) -> Finding | None:
    """The first thing wrong. GPUs that are idle because a process failed are not a second fault."""
    causes = [BARE] if ids is None else []
    if isinstance(ids, Sequence):
        causes.append(f"Every process asks for local device {ranges(ids)}.")
    if stranded := sum(len(node.stranded) for node in nodes):
        tasks = count(sum(node.tasks for node in nodes), "task")
        if causes:
            causes.append(FROM_ZERO)
        problem = f"{stranded:,} of {tasks} would not find the GPUs they ask for."
        return Finding("missing-gpu", "error", (), " ".join([problem, *causes]), "")
    allocated, used = sum(len(node.owners) for node in nodes), sum(node.used for node in nodes)
    if shared := any(len(owners) > 1 for node in set(nodes) for owners in node.owners):
        causes.insert(0, "Several processes would take the same GPU.")
    if used < allocated:
        problem = f"{allocated - used:,} of {count(allocated, 'GPU')} would sit idle."
        return Finding("idle-gpus", "warning", (), " ".join([problem, *causes]), "")
    return Finding("missing-gpu", "warning", (), " ".join(causes), "") if shared else None


def directives(spread: Spread, gpu_type: str) -> str:
    gpus = ceil(sum(share.gpus for share in spread) / len(spread))
    typed = f"{gpu_type}:{gpus}" if gpu_type else gpus
    options = (f"--nodes={len(spread)}", f"--ntasks-per-node={gpus}", f"--gpus-per-node={typed}")
    return "\n".join(f"#SBATCH {option}" for option in options)


def fix(directives: str, spreads: list[Spread], bind: str, ids: Ids) -> str:
    without = "" if ids is None else f", without local_device_ids or {IDS_VARIABLE}"
    advice = (
        f"Run one task for each GPU and call jax.distributed.initialize(){without}. Use these "
        f"in place of the other task and GPU options, srun's included:\n{directives}"
    )
    if fault(nodes_of(spreads[0], bind, local_device_ids), None):
        return advice
    call = ADAPTIVE_CALL
    plain = list(range(spreads[0][0].gpus // spreads[0][0].tasks))
    if len(plain) <= 16 and not any(fault(nodes_of(each, bind, plain), None) for each in spreads):
        call = f"jax.distributed.initialize(local_device_ids={plain})"
    return f"{advice}\nOr keep the script and call {call}."


def uneven(spreads: list[Spread], outcomes: list[tuple[Node, ...]], directives: str) -> Finding:
    what = "tasks and GPUs are spread over the nodes, and Slurm need not spread them evenly"
    if len(set(map(len, spreads))) > 1:
        what = "many nodes the job gets"
    message = f"The script leaves open how {what}."
    if any(node.stranded for nodes in outcomes for node in nodes):
        message += " A task may then find no GPU."
    return unclear(message, f"Say what each node gets, for example:\n{directives}")


def no_srun(nodes: int, tasks: int, gpus: int | None) -> Finding:
    message = "Without srun, JAX does not detect Slurm and jax.distributed.initialize() raises. "
    fix = "Start the program with srun, as in `srun python train.py`."
    if nodes > 1:
        message += f"One process runs, on the first of {nodes:,} nodes."
        return Finding("no-srun", "error", (), message, fix)
    if tasks > 1 and (gpus or 0) > 1:
        message += f"One process runs, though {tasks:,} tasks were asked for."
        return Finding("no-srun", "warning", (), message, fix)
    message += "One process does not need it, and uses all the GPUs of its node."
    fix = "Nothing, unless the program calls initialize(): then start it with srun."
    return Finding("no-srun", "note", (), message, fix)


def unclear(message: str, fix: str) -> Finding:
    return Finding("launch-unclear", "note", (), message, fix)
