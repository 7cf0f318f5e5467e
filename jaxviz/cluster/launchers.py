"""How an sbatch script starts its program, with srun or mpirun, and what that program inherits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxviz.cluster import slurm
from jaxviz.cluster.environment import IDS_VARIABLE, OPEN_MPI_RANK, VISIBLE_VARIABLES
from jaxviz.cluster.shell import ASSIGNMENT, Budget, Command, Shell, UnclosedError
from jaxviz.cluster.slurm import OpenQuestion, Refusal, Request, Spread, even_split

# An option that is given its own variable changes nothing, even where the value is open.
INHERITED = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus": ("SLURM_GPUS",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    "gpus-per-task": ("SLURM_GPUS_PER_TASK",),
    "cpus-per-task": ("SLURM_CPUS_PER_TASK",),
}
_CHANGE_NO_COUNT = ("cpus-per-task", "cpus-per-gpu", "nodelist")
# Commands that prepare or clean up, and so are never the program.
_CHORES = {
    *("cat", "cd", "chmod", "command", "cp", "date", "echo", "hostname", "jaxviz", "ls", "man"),
    *("mkdir", "ml", "module", "nvidia-smi", "pip", "printenv", "printf", "rm", "rocm-smi", ":"),
    *("rsync", "sleep", "source", ".", "tar", "type", "wait", "which", "[", "[[", "test", "exit"),
}
_LAUNCHERS = {"srun": "srun", "mpirun": "mpirun", "mpiexec": "mpirun"}
# Commands that start processes of their own.
_SPAWNERS = {*_LAUNCHERS, "torchrun", "torch.distributed.run", "ssh", "pdsh", "ibrun", "jsrun"}
# Commands that make a job from options of their own.
_ALLOCATORS = {"salloc", "sbatch"}

_SLOTS = "It has one slot for each task that the directives ask for."
_MPIRUN_TOTAL = ("np", "n", "c")
_MPIRUN_PER_NODE = ("N", "npernode")
# How many values follow each option of mpirun that changes no count.
_MPIRUN_IGNORED = {
    **dict.fromkeys(("mca", "gmca", "prtemca", "pmixmca"), 2),
    **dict.fromkeys(("bind-to", "rank-by", "wdir", "wd", "prefix", "output-filename"), 1),
    **dict.fromkeys(("allow-run-as-root", "tag-output", "report-bindings", "display-map"), 0),
    **dict.fromkeys(("timestamp-output", "merge-stderr-to-stdout", "v", "verbose", "q"), 0),
}


@dataclass
class JobStep:
    """The start of a program. `launcher` is "srun", "mpirun", or empty if it runs by itself.

    `ids` is the value of JAX_LOCAL_DEVICE_IDS in its processes. `lost_ids` is a value that the
    script sets and they do not get: it is not `exported`, or `request.export` holds it back.
    """

    launcher: str
    request: Request = field(default_factory=Request)
    ids: str = ""
    lost_ids: str = ""
    exported: bool = False
    python: bool = False
    background: bool = False
    assumptions: list[str] = field(default_factory=list)


def find_step(body: str, environment: Mapping[str, str], defaults: bool) -> JobStep:
    """The step that runs the main program. `defaults` is as for `Expander`."""
    shell = Shell(environment, defaults, Budget())
    steps: list[JobStep] = []
    try:
        for command in shell.commands(body):
            if _basename(command.words[0]) not in _CHORES and (step := _read_step(command, shell)):
                steps.append(step)
    except UnclosedError as error:
        return JobStep("srun", Request(unknown=[str(error)]))
    if not steps:
        return JobStep("srun", assumptions=["The script starts no program, so srun was assumed."])
    # Preparation and clean-up run in smaller steps than the program, and seldom in Python.
    steps = [step for step in steps if step.launcher] or steps
    if not steps[0].launcher:
        return _step_without_launcher(steps)
    steps = [step for step in steps if step.python] or steps
    most = slurm.TASKS_OR_GPUS
    main = max(reversed(steps), key=lambda step: step.request.counts.get("ntasks", most))
    if any((step.request, step.ids) != (main.request, main.ids) for step in steps):
        main.assumptions.append("The launches differ; the one with the most tasks was checked.")
    return main


def job_and_step(step: JobStep) -> tuple[Request, JobStep]:
    """Outside a job, srun makes one from its options, and runs its step on all of it."""
    job = replace(step.request, command="srun", export="")
    if per_gpu := job.counts.get("ntasks-per-gpu"):
        job.unknown = [*job.unknown, slurm.NTASKS_PER_GPU_VARIES.format(per_gpu)]
    return job, replace(step, request=Request(export=step.request.export))


def _step_without_launcher(steps: list[JobStep]) -> JobStep:
    """With no launcher in sight, one may be hidden in another script or in a variable."""
    programs = [step for step in steps if step.python]
    doubts = [step for step in programs or steps if step.request.unknown]
    return (doubts or programs or steps)[0]


def _read_step(command: Command, shell: Shell) -> JobStep | None:
    names = list(map(_basename, command.words))
    start = next((index for index, name in enumerate(names) if name in _LAUNCHERS), None)
    step = JobStep("" if start is None else _LAUNCHERS[names[start]], background=command.background)
    if allocators := sorted(_ALLOCATORS.intersection(names[:start])):
        step.request.unknown.append(f"The options of {allocators[0]} are not read.")
    if start is None and not _runs_python(command.words):
        step.request.unknown += _why_uncountable(command.words, direct=True)
        step.python = any(map(_SPAWNERS.__contains__, " ".join(names).split()))
        return step
    environment = shell.environment(command)
    program = command.words
    if start is not None:
        read = _read_srun if step.launcher == "srun" else _read_mpirun
        try:
            program = read(command.words[start + 1 :], step.request, environment)
        except ValueError as error:
            raise ValueError(f"On the {step.launcher} line: {error}") from None
        for name in ("SLURM_LOCALID", "SLURM_PROCID", OPEN_MPI_RANK):
            environment[name] = f"${{{name}}}"  # Each process has its own.
    if not (started := _unwrapped(program, environment, shell)):
        return None
    program, environment = started
    if " " in command.words:
        step.request.unknown.append("A space after a backslash cuts the command short. Remove it.")
    step.python = _runs_python(program)
    step.request.unknown += _why_uncountable(program, direct=start is None)
    if step.launcher and (wrapper := _hidden_command(program)):
        step.assumptions.append(f"{wrapper[:40]!r} is taken to start one process and set no ids.")
    if environment.keys() & set(VISIBLE_VARIABLES):
        step.request.unknown.append("The script chooses its own visible GPUs.")
    if environment.get("JAX_PLATFORMS") == "cpu":
        step.request.unknown.append("JAX_PLATFORMS=cpu keeps JAX off the GPUs.")
    step.ids = environment.get(IDS_VARIABLE, "")
    if not step.ids:
        step.lost_ids = command.assigned.get(IDS_VARIABLE) or shell.values.get(IDS_VARIABLE, "")
        step.exported = IDS_VARIABLE in shell.environment(command)
    return step


def _read_srun(words: list[str], request: Request, environment: dict[str, str]) -> list[str]:
    """Fill in `request`, leave in `environment` what tasks get, and return their command."""
    found, program = slurm.parse_options(words, until_command=True)
    inherited = INHERITED if "SLURM_PROCID" in environment else {}  # Only a job has them.
    for name, value in found:
        if name == "export" or "$" not in value:
            request.apply(name, value)
        elif name not in _CHANGE_NO_COUNT and value.strip("${}") not in inherited.get(name, ()):
            request.unknown.append(f"srun's --{name} is {value[:40]!r}, known only when it runs.")
    export = request.export or environment.get("SLURM_EXPORT_ENV", "ALL")
    request.export = ""  # From here on it says only whether variables are held back.
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", export)
    if any(item.startswith("$") for item in items):
        environment[IDS_VARIABLE] = export
    elif "ALL" not in map(str.upper, items):
        request.export = "NONE"
        for name in environment.keys() - set(items):
            if not name.startswith("SLURM_"):
                del environment[name]
    environment.update(assignments(items))
    for name in VISIBLE_VARIABLES:  # Slurm sets these anew for each task.
        environment.pop(name, None)
    if ":" in program and "ntasks" in request.counts:
        request.unknown.append("Heterogeneous steps are not modelled.")
    return program


def assignments(words: list[str]) -> dict[str, str]:
    """The variables among the words, as `env` and container runtimes take them."""
    matches = (ASSIGNMENT.fullmatch(word.removeprefix("--env=")) for word in words)
    return {match[1]: match[3] for match in matches if match}


def _unwrapped(
    program: list[str], environment: dict[str, str], outer: Shell
) -> tuple[list[str], dict[str, str]] | None:
    """The program and its variables, past `env` and `bash -c`. None if it is only a chore."""
    inline = None
    for index, word in enumerate(program[:-1]):
        before = set(map(_basename, program[max(0, index - 4) : index]))
        if re.fullmatch(r"-[a-z]*c", word) and before & {"bash", "sh"}:
            inline = index + 1
            break
    environment = environment | assignments(program[:inline])
    if inline is None:
        return None if program and _basename(program[0]) in _CHORES else (program, environment)
    shell = Shell(environment, outer.expander.defaults, outer.expander.budget)
    started = None
    for command in shell.commands(program[inline]):
        better = not started or _runs_python(command.words) or not _runs_python(started[0])
        if better and _basename(command.words[0]) not in _CHORES:
            started = command.words, shell.environment(command) | assignments(command.words)
    return started


def _why_uncountable(program: list[str], direct: bool) -> list[str]:
    """Why the processes that this command starts cannot be counted."""
    if spawners := sorted(_SPAWNERS.intersection(map(_basename, " ".join(program).split()))):
        return [f"{spawners[0]} starts processes of its own."]
    unread = _hidden_command(program)
    if direct and unread:
        return [f"The script does not show what {unread[:40]!r} starts."]
    if not direct and _basename(" ".join(program)) in ("bash", "sh"):
        return ["The tasks read their commands from standard input."]
    if unread.startswith("$") and not unread.endswith(".sh") and program[1:]:
        return [f"{unread[:40]!r} may hold more options for the launcher."]
    return []


def _hidden_command(program: list[str]) -> str:
    """The unknown variable or the shell script that holds the real command, if one does."""
    first = program[0] if program else ""
    if first.startswith("$") and "/" not in first and "python" not in first.lower():
        return first
    return next((word for word in program[:2] if word.endswith(".sh")), "")


def _basename(word: str) -> str:
    return word.rpartition("/")[2]


def _runs_python(words: list[str]) -> bool:
    return any(re.search(r"\bpython|\.py\b", word, re.IGNORECASE) for word in words)


def _read_mpirun(words: list[str], request: Request, environment: dict[str, str]) -> list[str]:
    """Fill in `request`, add to `environment` what -x sets, and return the command."""
    rest = words[::-1]
    while rest and rest[-1].startswith("-"):
        name, equals, value = rest.pop().lstrip("-").partition("=")
        if name in _MPIRUN_IGNORED:
            del rest[max(0, len(rest) - _MPIRUN_IGNORED[name] + len(equals)) :]
        elif name == "oversubscribe":
            request.overcommit = True
        elif name == "pernode":
            request.counts["ntasks-per-node"] = 1
        elif name in (*_MPIRUN_TOTAL, *_MPIRUN_PER_NODE, "map-by", "x"):
            if rest and not equals:
                value = rest.pop()
            _apply_mpirun_option(request, environment, name, value)
        else:
            request.unknown.append(f"mpirun's option {name[:40]!r} is not modelled.")
            break
    if ":" in rest:
        request.unknown.append("Several programs under one mpirun are not modelled.")
    return rest[::-1]


def _apply_mpirun_option(
    request: Request, environment: dict[str, str], name: str, value: str
) -> None:
    if name == "x":
        variable, equals, setting = value.partition("=")
        if equals:
            environment[variable] = setting
    elif name in _MPIRUN_TOTAL and value == "${SLURM_NTASKS}":
        pass  # That is every slot, as with no number.
    elif "$" in value:
        request.unknown.append(f"mpirun's -{name} is {value[:40]!r}, known only when it runs.")
    elif name != "map-by":
        option = "ntasks" if name in _MPIRUN_TOTAL else "ntasks-per-node"
        request.counts[option] = slurm.parse_number(option, value)
    else:
        policy = value.lower()
        request.overcommit |= ":oversubscribe" in policy
        if match := re.match(r"ppr:(\d+):node", policy):
            request.counts["ntasks-per-node"] = slurm.parse_number("ntasks-per-node", match[1])
        elif policy.startswith("node"):
            request.round_robin = True
        elif policy.startswith(("ppr", "seq", "rankfile")) or ":span" in policy:
            request.unknown.append(f"mpirun's --map-by {value[:40]} is not modelled.")


def placed_by_mpirun(spread: Spread, job: Request, step: Request) -> Spread:
    """Each of the job's tasks is a slot, and mpirun fills one node's slots before the next's."""
    if job.counts.keys() & {"gpus-per-task", "ntasks-per-gpu"} and len(spread) > 1:
        raise OpenQuestion("GPUs that are bound to tasks are bound to mpirun's daemons instead.")
    slots = [share.tasks for share in spread]
    per_node, total = step.counts.get("ntasks-per-node"), step.counts.get("ntasks")
    if job.exclusive and not job.counts.keys() & {"ntasks", "ntasks-per-node"}:
        if not per_node:
            raise OpenQuestion("With no task count, mpirun has a slot for each CPU of a node.")
        slots = [per_node] * len(spread)
    room = [per_node] * len(spread) if per_node else slots
    total = total or sum(room)
    if total > sum(room) and (per_node or not step.overcommit):
        raise Refusal(f"mpirun is asked for {total:,} processes in {sum(room):,} slots. {_SLOTS}")
    if per_node and per_node > min(slots) and not step.overcommit:
        raise Refusal(
            f"mpirun is asked for {per_node} processes a node, not {min(slots)}. {_SLOTS}"
        )
    if step.round_robin or total > sum(room):
        counts = even_split(total, len(spread))
    else:
        counts = []
        for most in room:
            counts.append(min(most, total))
            total -= counts[-1]
    shares = [share._replace(tasks=n) for share, n in zip(spread, counts, strict=True)]
    # The first node's processes are the script's own children, and see all that the job holds.
    return (shares[0]._replace(granted=shares[0].gpus), *shares[1:])
