"""What an sbatch script asks Slurm for, and how it starts its program."""

import re
import shlex
import textwrap
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from jaxviz import limits
from jaxviz.cluster import shell

# docs/cluster.md states the same numbers.
SCRIPT_CHARACTERS = 200_000
NODES = 32_768
TASKS_OR_GPUS = 262_144
TASKS_OR_GPUS_PER_NODE = 512

IDS_VARIABLE = "JAX_LOCAL_DEVICE_IDS"
_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus"}
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_PER_NODE = ("ntasks-per-node", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu")
_UNMODELLED = ("gpus-per-socket", "ntasks-per-socket", "multi-prog", "het-group")
_READ = (*_SHORT.values(), *_PER_NODE, "gres", "gpu-bind", "tres-per-task", "tres-bind", "wrap")
# Options whose value, if they have one, is never the next word.
_SHORT_FLAGS = "EHIkKlOQsuvXZ"
_FLAGS = (
    *("bcast", "compress", "contiguous", "disable-status", "exact", "exclusive", "hold", "label"),
    *("immediate", "kill-on-bad-exit", "multi-prog", "nice", "no-kill", "overcommit", "overlap"),
    *("oversubscribe", "preserve-env", "propagate", "pty", "quiet", "unbuffered", "verbose"),
)
_INHERITED = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus": ("SLURM_GPUS",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    "gpus-per-task": ("SLURM_GPUS_PER_TASK",),
}
_CHORES = {
    *("cat", "cd", "chmod", "command", "cp", "date", "echo", "hostname", "jaxviz", "ls", "man"),
    *("mkdir", "ml", "module", "nvidia-smi", "pip", "printenv", "printf", "rm", "rocm-smi"),
    *("rsync", "set", "sleep", "source", ".", "tar", "type", "unset", "wait", "which", "[", "[["),
}
_LAUNCHERS = {"mpirun", "mpiexec", "torchrun", "ssh", "pdsh", "ibrun", "jsrun"}


@dataclass
class Request:
    """The options of the directives or of one srun. `counts` goes by long option name."""

    counts: dict[str, int] = field(default_factory=dict)
    most_nodes: int | None = None
    gpu_type: str = ""
    bind: str = ""
    unknown: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Script:
    """`step` is None if the program starts without srun. `remarks` change no count."""

    job: Request
    step: Request | None
    ids: str
    remarks: tuple[str, ...]


def read_script(text: str) -> Script:
    limits.require(len(text), SCRIPT_CHARACTERS, "characters", "Pass the sbatch script alone.")
    text = textwrap.dedent("\n".join(text.removeprefix("\ufeff").splitlines()))
    job, remarks, started = Request(), [], False
    for number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("#SBATCH"):
            started |= line.strip()[:1] not in ("", "#")
            continue
        try:
            words = shlex.split(line.lstrip().removeprefix("#SBATCH"), comments=True)
            options = _options(words, until_command=False)[0]
            if started or line[0] != "#":
                if options:
                    why = "follows the first command" if started else "is indented"
                    remarks.append(f"sbatch ignores line {number}, which {why}.")
            elif words[:1] in (["hetjob"], ["packjob"]):
                job.unknown.append("Heterogeneous jobs are not modelled.")
            else:
                _apply(job, options)
                text += "".join(f"\n{value}" for name, value in options if name == "wrap")
        except ValueError as error:
            raise ValueError(f"Line {number}, {line.strip()[:80]!r}: {error}") from None
    commands = list(shell.commands(text, (IDS_VARIABLE,), SCRIPT_CHARACTERS))
    step, ids = _launch(commands, job, remarks)
    return Script(job, step, ids, tuple(remarks))


def _launch(
    commands: list[shell.Command], job: Request, remarks: list[str]
) -> tuple[Request | None, str]:
    """The srun that starts the program, and the value that JAX_LOCAL_DEVICE_IDS has there."""
    steps, direct = [], []
    for command in commands:
        names = [PurePosixPath(word).name for word in command.words]
        if names[0] in _CHORES:
            continue
        if "srun" not in names:
            direct.append(names)
            continue
        options, program = _options(command.words[names.index("srun") + 1 :], until_command=True)
        if not program or PurePosixPath(program[0]).name not in _CHORES:
            steps.append((_step(options, program, job), command))
    if not steps:
        return _without_srun(direct, remarks), ""
    # Preparation and clean-up run in smaller steps than the program, and seldom in Python.
    steps = [pair for pair in steps if _runs_python(pair[1].words)] or steps
    step, command = max(reversed(steps), key=lambda s: s[0].counts.get("ntasks", TASKS_OR_GPUS))
    if command.background and step.counts.items() - job.counts.items():
        step.unknown.append("srun runs in the background, so other steps may share the GPUs.")
    elif any(other != step for other, _ in steps):
        remarks.append("The srun commands differ; the one with the most tasks was checked.")
    exported = re.search(rf"{IDS_VARIABLE}=([^\s;&]+)", " ".join(command.words))
    return step, exported[1] if exported else command.variables[IDS_VARIABLE]


def _without_srun(commands: list[list[str]], remarks: list[str]) -> Request | None:
    if not commands:
        remarks.append("The script starts no program, so a plain srun was assumed.")
        return Request()
    for names in commands:
        wrapper = names[1] if names[0] in ("bash", "sh") and names[1:] else names[0]
        hidden = wrapper.endswith(".sh") and not any(map(_runs_python, commands))
        hidden |= wrapper.startswith("$") and "python" not in wrapper.lower()
        if hidden or _LAUNCHERS.intersection(names) or re.search(r"\bsrun\s", " ".join(names)):
            return Request(unknown=[f"The script does not show what {names[0][:40]!r} starts."])
    return None


def _runs_python(words: list[str]) -> bool:
    return any(re.search(r"\bpython|\.py\b", word) for word in words)


def _step(options: list[tuple[str, str]], program: list[str], job: Request) -> Request:
    step = Request()
    for name, value in options:
        if not re.search("[$`]", value):
            try:
                _apply(step, [(name, value)])
            except ValueError as error:
                raise ValueError(f"On the srun line: {error}") from None
        elif value.strip("${}") not in _INHERITED.get(name, ()):
            step.unknown.append(f"srun's --{name} is {value[:40]!r}, known only when it runs.")
    if program[1:] and program[0].startswith("$") and "python" not in program[0].lower():
        step.unknown.append(f"{program[0][:40]!r} may hold more options for srun.")
    if launchers := sorted(_LAUNCHERS.intersection(" ".join(program).split())):
        step.unknown.append(f"{launchers[0]} starts processes of its own.")
    if ":" in program and "ntasks" in step.counts and not job.unknown:
        step.unknown.append("Heterogeneous steps are not modelled.")
    if re.search("(CUDA|ROCR|HIP)_VISIBLE_DEVICES=", " ".join(program)):
        step.unknown.append("The command under srun chooses its own visible GPUs.")
    return step


def _options(words: list[str], until_command: bool) -> tuple[list[tuple[str, str]], list[str]]:
    """The options that matter here, and the words after all options.

    Sites add options of their own, so argparse and getopt could not tell where the command starts.
    """
    found, rest = [], words[::-1]
    while rest and (rest[-1].startswith("-") or not until_command):
        word = rest.pop()
        if word == "--":
            break
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            name = _spelled_out(typed)
            waits = not equals and name not in _FLAGS
        elif word.startswith("-"):
            letters = word[1:].lstrip(_SHORT_FLAGS)
            name, value, waits = _SHORT.get(letters[:1], ""), letters[1:], len(letters) == 1
        else:
            continue
        if waits and rest and not rest[-1].startswith("-"):
            value = rest.pop()
        if name in _READ or name in _UNMODELLED:
            found.append((name, value))
    return found, rest[::-1]


def _spelled_out(typed: str) -> str:
    """Slurm accepts any prefix that fits one option alone."""
    known = (*_READ, *_UNMODELLED, *_ALIASES, *_FLAGS)
    fits = [typed] if typed in known else [name for name in known if name.startswith(typed)]
    if len(fits) > 1 and set(fits) & set(_READ):
        raise ValueError(f"--{typed} is ambiguous. Write one of --{', --'.join(fits)}.")
    return _ALIASES.get(fits[0], fits[0]) if fits else typed


def _apply(request: Request, options: list[tuple[str, str]]) -> None:
    for name, value in options:
        if name in _UNMODELLED:
            request.unknown.append(f"--{name} is not modelled.")
        elif name == "nodes":
            sizes = [_number(name, size) for size in re.split("[-,]", value.partition(":")[0])]
            request.counts[name], request.most_nodes = min(sizes), max(sizes)
        elif name == "gpu-bind":
            request.bind = value.removeprefix("verbose").removeprefix(",")
        elif name == "tres-bind":
            if match := re.search(r"gpu:(?:verbose,)?([^+]*)", value):
                request.bind = match[1]
        elif name in ("gres", "tres-per-task"):
            entries = [re.split("[:=]", item.removeprefix("gres/")) for item in value.split(",")]
            gpus = [entry[1:] for entry in entries if entry[0] == "gpu"]
            if gpus or (name, value) == ("gres", "none"):
                # A missing count means one: "gpu" and "gpu:a100".
                counted = [e if e[1:] or "".join(e).isdecimal() else [*e, "1"] for e in gpus]
                option = "gpus-per-node" if name == "gres" else "gpus-per-task"
                _count_gpus(request, option, counted)
        elif name.startswith("gpus"):
            _count_gpus(request, name, [item.split(":") for item in value.split(",")])
        elif name != "wrap":
            request.counts[name] = _number(name, value)


def _count_gpus(request: Request, name: str, entries: list[list[str]]) -> None:
    """Each entry is [count] or [type, count]."""
    request.counts[name] = sum(_number(name, entry[-1], least=0) for entry in entries)
    typed = len(entries) == 1 and entries[0][1:] and re.fullmatch(r"[\w.-]+", entries[0][0])
    request.gpu_type = entries[0][0] if typed else ""


def _number(name: str, value: str, least: int = 1) -> int:
    if not re.fullmatch("[0-9]{1,30}", value) or int(value) < least:
        hint = " sbatch expands no variables in directives." if "$" in value else ""
        raise ValueError(
            f"--{name} needs a whole number of at least {least}, not {value[:40]!r}.{hint}"
        )
    most = TASKS_OR_GPUS_PER_NODE if name in _PER_NODE else TASKS_OR_GPUS
    most = NODES if name == "nodes" else most
    limits.require(int(value), most, f"for --{name}", "Check the number.")
    return int(value)
