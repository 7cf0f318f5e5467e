"""What is wrong with a launch, what its counts assume, and how to mend it."""

import re
from collections.abc import Sequence

from jaxviz.checks.report import Finding
from jaxviz.cluster.allocation import Ids, Node, Spread, gpus_in, nodes_of, tasks_in
from jaxviz.cluster.environment import IDS_VARIABLE, local_device_ids
from jaxviz.cluster.launchers import JobStep
from jaxviz.cluster.options import Request
from jaxviz.text import count, ranges

ADAPTIVE_CALL = "jax.distributed.initialize(local_device_ids=jv.local_device_ids())"
BARE = "Under Slurm, jax.distributed.initialize() gives each process one GPU, [SLURM_LOCALID]."
BARE_MPI = "Under mpirun, jax.distributed.initialize() gives each process one GPU, its local rank."
ALONE = (
    "This job is one process, so it is fine if the program never calls initialize(): JAX then "
    "uses every GPU that it sees."
)
BOUND = (
    "GPUs are bound to tasks. Where cgroups hide the other tasks' GPUs, NCCL can fail to reach "
    "them."
)
OPEN_MPI_5 = (
    "JAX detects Open MPI 5 only from version 0.11.2, and then needs mpi4py. Before that, "
    "jax.distributed.initialize() cannot tell the processes apart."
)
USE_MPI4PY = (
    'Install mpi4py and call jax.distributed.initialize(cluster_detection_method="mpi4py"), '
    "or start the program with srun."
)
FROM_ZERO = "A process numbers the GPUs that it can see from 0."


def fault(nodes: tuple[Node, ...], ids: Ids, bare: str = BARE) -> Finding | None:
    """The first thing wrong. GPUs that are idle because a process failed are not a second fault."""
    reasons = [bare] if ids is None else []
    if isinstance(ids, Sequence):
        reasons.append(f"Every process asks for local device {ranges(ids)}.")
    if stranded := sum(len(node.stranded) for node in nodes):
        tasks = count(sum(node.tasks for node in nodes), "task")
        if reasons:
            reasons.append(FROM_ZERO)
        problem = f"{stranded:,} of {tasks} would not find the GPUs they ask for."
        return Finding("missing-gpu", "error", (), " ".join([problem, *reasons]), "")
    allocated, used = sum(len(node.owners) for node in nodes), sum(node.used for node in nodes)
    if shared := any(len(owners) > 1 for node in set(nodes) for owners in node.owners):
        reasons.insert(0, "Several processes would take the same GPU.")
    if used < allocated:
        problem = f"{allocated - used:,} of {count(allocated, 'GPU')} would sit idle."
        return Finding("idle-gpus", "warning", (), " ".join([problem, *reasons]), "")
    return Finding("missing-gpu", "warning", (), " ".join(reasons), "") if shared else None


def causes(spread: Spread, job: Request, step: JobStep, bind: str, ids: Ids) -> list[str]:
    """What in the script leads to a fault, or excuses it."""
    first, asked, sentences = spread[0], step.request.counts, []
    if hides_peers(spread, bind):
        sentences.append(f"{_binder(job, step.request)} hides each task's GPUs from the others.")
    if first.granted < first.gpus:
        holder = "--exclusive" if job.exclusive else "The job"
        sentences.append(f"{holder} holds {first.gpus} GPUs a node; the step gets {first.granted}.")
    overruled = asked.get("ntasks-per-node", first.tasks) != first.tasks and "ntasks" not in asked
    if overruled and step.launcher == "srun":
        sentences.append("srun ignores its --ntasks-per-node for the directives' task count.")
    if ids is None and len(spread) == 1 and first.tasks == 1:
        sentences.append(ALONE)
    return sentences


def _binder(job: Request, step: Request) -> str:
    """The option that binds GPUs to tasks."""
    if step.bind or job.bind:
        return "--gpu-bind"
    return "--gpus-per-task" if "gpus-per-task" in job.counts | step.counts else "--ntasks-per-gpu"


def directives(spread: Spread, job: Request) -> str:
    """One unbound task for each GPU, on the nodes, GPUs and CPUs that the job asked for."""
    gpus, tasks = gpus_in(spread), tasks_in(spread)
    each, left_over = divmod(gpus, len(spread))
    typed = job.typed.get("gres") or next(iter(job.typed.values()), "")
    model = "" if "," in typed else "".join(typed.rpartition(":")[:2])
    options = [f"--nodes={len(spread)}"]
    if left_over:
        options += [f"--ntasks={gpus}", f"--gpus-per-task={model}1", "--gpu-bind=none"]
    else:
        mixed = "," in typed and job.gpus_per_node == each
        per_node = typed if mixed else f"{model}{each}"
        options += [f"--ntasks-per-node={each}", f"--gpus-per-node={per_node}"]
    if per_gpu := job.counts.get("cpus-per-gpu"):
        options.append(f"--cpus-per-gpu={per_gpu}")
    elif (cpus := tasks * job.counts.get("cpus-per-task", 1) // gpus) > 1:
        options.append(f"--cpus-per-task={cpus}")
    return "\n".join(f"#SBATCH {option}" for option in options)


def replacing(directives: str, launcher: str) -> str:
    included = f", {launcher}'s included" if launcher else ""
    return f"Use these in place of the other task, CPU and GPU options{included}:\n{directives}"


def fix(replacement: str, spreads: list[Spread], bind: str, ids: Ids) -> str:
    without = "" if ids is None else f", without local_device_ids or {IDS_VARIABLE}"
    advice = (
        f"Run one task for each GPU and call jax.distributed.initialize(){without}. {replacement}"
    )
    if hides_peers(spreads[0], bind) or fault(nodes_of(spreads[0], bind, local_device_ids), None):
        return advice
    call = ADAPTIVE_CALL
    plain = list(range(spreads[0][0].gpus // spreads[0][0].tasks))
    if len(plain) <= 16 and not any(fault(nodes_of(each, bind, plain), None) for each in spreads):
        call = f"jax.distributed.initialize(local_device_ids={plain})"
    return f"{advice}\nOr keep the script and call {call}."


def hides_peers(spread: Spread, bind: str) -> bool:
    return bind != "none" and any(share.tasks > 1 and share.granted > 1 for share in spread)


def lost_ids(step: JobStep) -> tuple[str, str]:
    """Why the script's JAX_LOCAL_DEVICE_IDS does not arrive, and the remedy."""
    reasons, remedies = [], []
    if not step.exported:
        reasons.append(f"{IDS_VARIABLE} is set but not exported, so no task gets it.")
        remedies.append(f"Add `export {IDS_VARIABLE}` before the {step.launcher} line.")
    if step.request.export:
        reasons.append(f"--export keeps {IDS_VARIABLE} from the tasks.")
        remedies.append("Give srun --export=ALL.")
    return " ".join(reasons), " ".join(remedies)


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


def refused(message: str, fix: str) -> Finding:
    return Finding("launch-refused", "error", (), message, fix)


def unclear(message: str, fix: str = "Nothing, if that is as meant.") -> Finding:
    return Finding("launch-unclear", "note", (), message, fix)


def assumed(message: str, fix: str = "Nothing, if that is so.") -> Finding:
    return Finding("launch-assumed", "note", (), message, fix)


_LOADS_OPEN_MPI_5 = re.compile(r"^[ \t]*(module|ml) [^#\n]*openmpi[/-]5\b", re.I | re.M)


def about_the_script(body: str, step: JobStep, without_defaults: JobStep) -> list[Finding]:
    notes = list(map(unclear, step.assumptions))
    if (step.request, step.ids) != (without_defaults.request, without_defaults.ids):
        message = "The counts hold for the script's defaults, which arguments or variables replace."
        notes.append(assumed(message))
    if step.launcher != "mpirun":
        return notes
    if _LOADS_OPEN_MPI_5.search(body):
        message = f"The script loads Open MPI 5. {OPEN_MPI_5}"
        return [*notes, Finding("mpi-undetected", "warning", (), message, USE_MPI4PY)]
    message = f"mpirun is taken to be Open MPI 4. {OPEN_MPI_5}"
    return [*notes, assumed(message, "Run `mpirun jaxviz doctor` in the job to be sure.")]


def about_the_site(
    job: Request,
    step: JobStep,
    held: Spread,
    placed: Spread,
    hardware: int | None,
    replacement: str,
) -> list[Finding]:
    """`held` is the job as the directives ask for it, and `placed` as the step lays it out."""
    if job.exclusive and not hardware:
        gpus = count(held[0].gpus, "GPU")
        message = f"--exclusive holds every GPU of a node, and a node is taken to have {gpus}."
        return [assumed(message, "If it has more, pass gpus_per_node=.")]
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
    return [assumed(message, replacement)]
