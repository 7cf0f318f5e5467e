"""A model of Slurm, as far as it decides which task gets which GPU.

`read_script` reads the #SBATCH directives into a `Request`. `job_spreads` lays that over nodes, and
`step_spreads` narrows it by srun's own options. The `require_` functions raise what Slurm refuses.
"""

import re
import shlex
import textwrap
from dataclasses import dataclass, field
from math import ceil, prod
from typing import NamedTuple

from jaxviz import limits
from jaxviz.cluster.shell import SCRIPT_CHARACTERS
from jaxviz.text import count

# The largest job that is modelled. The manual states the same numbers.
NODES = 32_768
TASKS_OR_GPUS = 262_144
TASKS_OR_GPUS_PER_NODE = 512

_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus", "c": "cpus-per-task", "w": "nodelist"}
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_PER_NODE = ("ntasks-per-node", "gpus-per-node", "gres", "gpus-per-task", "ntasks-per-gpu")
_UNMODELLED = ("gpus-per-socket", "ntasks-per-socket", "multi-prog", "het-group", "nodefile")
_TEXTS = ("gpu-bind", "tres-per-task", "tres-bind", "export", "exclusive", "overcommit", "wrap")
_READ = (*_SHORT.values(), *_PER_NODE, *_TEXTS, "cpus-per-gpu")
# _Options whose value, if they have one, is never the next word.
_SHORT_FLAGS = "EHIkKlOQsuvXZ"
_FLAGS = (
    *("bcast", "compress", "contiguous", "disable-status", "exact", "exclusive", "hold", "label"),
    *("immediate", "kill-on-bad-exit", "multi-prog", "nice", "no-kill", "overcommit", "overlap"),
    *("oversubscribe", "preserve-env", "propagate", "pty", "quiet", "unbuffered", "verbose"),
    *("container-mount-home", "no-container-mount-home", "container-writable"),
    *("container-remap-root", "no-container-remap-root", "no-container-entrypoint"),
)

# Only chooses which spread is drawn when the node count is open. No count rests on it.
_USUAL_GPUS = 8
_EXCLUSIVE_PAIRS = (
    ("ntasks-per-gpu", "ntasks-per-node"),
    ("ntasks-per-gpu", "gpus-per-task"),
)
_GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
NTASKS_PER_GPU_VARIES = "What srun makes of --ntasks-per-gpu={} varies with its version."

_Options = list[tuple[str, str]]


@dataclass
class Request:
    """The options of the directives or of one launcher. `counts` and `typed` go by long name.

    `typed` holds those GPU options that name a model, as in "a100:4". `command` is the one that
    makes the job: sbatch, or an srun that runs outside any job.
    """

    counts: dict[str, int] = field(default_factory=dict)
    most_nodes: int | None = None
    named_nodes: int = 0
    typed: dict[str, str] = field(default_factory=dict)
    bind: str = ""
    export: str = ""
    exclusive: bool = False
    overcommit: bool = False
    round_robin: bool = False
    unknown: list[str] = field(default_factory=list)
    command: str = "sbatch"

    @property
    def dropped_nodes(self) -> int:
        """Slurm gives a job no more nodes than tasks, whatever it asks for."""
        nodes = self.counts.get("nodes", self.named_nodes)
        return max(0, nodes - self.counts.get("ntasks", nodes))

    @property
    def asks_for_gpus(self) -> bool:
        return any(map(self.counts.get, _GPU_OPTIONS))

    @property
    def gpus_per_node(self) -> int | None:
        """Given both options, Slurm goes by --gres."""
        return self.counts.get("gres", self.counts.get("gpus-per-node"))

    def apply(self, name: str, value: str) -> None:
        if name in _UNMODELLED or (name == "nodelist" and "/" in value):
            self.unknown.append(f"--{name} is not modelled.")
        elif name == "nodes":
            node_counts = [
                parse_number(name, size) for size in re.split("[-,]", value.partition(":")[0])
            ]
            self.counts[name], self.most_nodes = min(node_counts), max(node_counts)
        elif name == "nodelist":
            self.named_nodes = _hosts_in(value)
        elif name == "export":
            self.export = value
        elif name == "exclusive":
            self.exclusive = value not in ("user", "mcs")
        elif name == "overcommit":
            self.overcommit = True
        elif name == "gpu-bind":
            self.bind = value.removeprefix("verbose").removeprefix(",")
        elif name == "tres-bind":
            if match := re.search(r"gpu:(?:verbose,)?([^+]*)", value):
                self.bind = match[1]
        elif name in ("gres", "tres-per-task"):
            self._apply_resources(name, value)
        elif name.startswith("gpus"):
            self._count_gpus(name, [item.split(":") for item in value.split(",")])
        elif name != "wrap":
            self.counts[name] = parse_number(name, value)

    def _apply_resources(self, name: str, value: str) -> None:
        gpus = []
        for item in value.split(","):
            resource, *entry = re.split("[:=]", item.removeprefix("gres/"))
            if resource == "gpu":
                counted = entry[1:] or "".join(entry).isdecimal()
                gpus.append(entry if counted else [*entry, "1"])  # As in "gpu" and "gpu:a100".
            elif resource == "cpu" and entry:
                self.apply("cpus-per-task", entry[0])
        if gpus or (name, value.lower()) == ("gres", "none"):
            self._count_gpus("gres" if name == "gres" else "gpus-per-task", gpus)

    def _count_gpus(self, name: str, entries: list[list[str]]) -> None:
        """Each entry is [count] or [model, count]."""
        self.counts[name] = sum(parse_number(name, entry[-1], least=0) for entry in entries)
        self.typed.pop(name, None)
        text = ",".join(map(":".join, entries))
        if re.fullmatch(r"([\w.-]+:\d+(,|$))+", text):
            self.typed[name] = text


@dataclass(frozen=True)
class Script:
    """`body` is what the shell runs. `remarks` change no count."""

    job: Request
    body: str
    remarks: tuple[str, ...]

    @property
    def has_directives(self) -> bool:
        return any(line.lstrip().startswith("#SBATCH") for line in self.body.split("\n"))


def read_script(text: str) -> Script:
    limits.require(len(text), SCRIPT_CHARACTERS, "characters", "Pass the sbatch script alone.")
    text = textwrap.dedent("\n".join(text.removeprefix("\ufeff").splitlines()))
    job, remarks, started = Request(), [], False
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("#SBATCH"):
            started |= line.strip()[:1] not in ("", "#")
            continue
        try:
            words = shlex.split(line.lstrip().removeprefix("#SBATCH"), comments=True)
            found = parse_options(words, until_command=False)[0]
            if started or line[0] != "#":
                if found:
                    why = "follows the first command" if started else "is indented"
                    remarks.append(f"sbatch ignores line {line_number}, which {why}.")
            elif words[:1] in (["hetjob"], ["packjob"]):
                job.unknown.append("Heterogeneous jobs are not modelled.")
            else:
                for name, value in found:
                    job.apply(name, value)
                    if name == "wrap":
                        text += f"\n{value}"
        except ValueError as error:
            raise ValueError(f"Line {line_number}, {line.strip()[:80]!r}: {error}") from None
    return Script(job, text, tuple(remarks))


def parse_options(words: list[str], until_command: bool) -> tuple[_Options, list[str]]:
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
            if "O" in word.removesuffix(letters):
                found.append(("overcommit", ""))
        else:
            continue
        if waits and rest and not rest[-1].startswith("-"):
            value = rest.pop()
        if name in _READ or name in _UNMODELLED:
            found.append((name, value))
    return found, rest[::-1]


def parse_number(name: str, value: str, least: int = 1) -> int:
    if not re.fullmatch("[0-9]{1,30}", value) or int(value) < least:
        hint = " sbatch expands no variables in directives." if "$" in value else ""
        raise ValueError(
            f"--{name} needs a whole number of at least {least}, not {value[:40]!r}.{hint}"
        )
    most = TASKS_OR_GPUS_PER_NODE if name in _PER_NODE else TASKS_OR_GPUS
    most = NODES if name == "nodes" else most
    limits.require(int(value), most, f"for --{name}", "Check the number.")
    return int(value)


def _spelled_out(typed: str) -> str:
    """Slurm accepts any prefix that fits one option alone."""
    known = dict.fromkeys((*_READ, *_UNMODELLED, *_ALIASES, *_FLAGS))
    fits = [typed] if typed in known else [name for name in known if name.startswith(typed)]
    if len(fits) > 1 and set(fits) & set(_READ):
        raise ValueError(f"--{typed} is ambiguous. Write one of --{', --'.join(fits)}.")
    return _ALIASES.get(fits[0], fits[0]) if fits else typed


def _hosts_in(nodelist: str) -> int:
    """How many hosts a list such as "a,gpu[01-03,7]" names."""
    hosts = 0
    for pattern in set(re.findall(r"(?:\[[\d,-]*\]|[^,\s])+", nodelist)):
        hosts += prod(map(_numbers_in, re.findall(r"\[([\d,-]*)\]", pattern)))
        limits.require(min(hosts, 10**18), NODES, "for --nodelist", "Check the list.")
    return hosts


def _numbers_in(spans: str) -> int:
    ends = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", spans)
    return sum(abs(int(last or first) - int(first)) + 1 for first, last in ends)


class Share(NamedTuple):
    """One node's part of a job: its GPUs, how many of them the step gets, and its tasks."""

    gpus: int
    granted: int
    tasks: int


Spread = tuple[Share, ...]  # One way to lay a job out: a share for each of its nodes.


def gpus_in(spread: Spread) -> int:
    return sum(share.gpus for share in spread)


def tasks_in(spread: Spread) -> int:
    return sum(share.tasks for share in spread)


class OpenQuestion(Exception):
    """The script does not say enough. The message says what is missing."""


class Refusal(Exception):
    """The launch would be turned down. The message says by whom, and why."""


def job_spreads(job: Request, node_gpus: int | None) -> list[Spread]:
    """The even spread first, then the extremes that the directives also allow.

    `node_gpus` is how many GPUs the cluster's nodes have, if the user has said.
    """
    if job.unknown:
        raise OpenQuestion(" ".join(dict.fromkeys(job.unknown)))
    asked = job.counts.get
    per_node, per_task, per_gpu = job.gpus_per_node, asked("gpus-per-task"), asked("ntasks-per-gpu")
    tasks, gpus, tasks_per_node = asked("ntasks"), asked("gpus"), asked("ntasks-per-node")
    if per_gpu and tasks and not (gpus or per_node):
        gpus = ceil(tasks / per_gpu)
    if not (per_node or per_task or gpus):
        if not node_gpus:
            raise OpenQuestion("The script asks for no GPUs, so their number is up to the cluster.")
        per_node = node_gpus
    if gpus and not (tasks or tasks_per_node):
        if per_gpu:
            tasks = gpus * per_gpu
        elif per_task:
            tasks = ceil(gpus / per_task)
    if per_node and not (tasks or tasks_per_node):
        if per_gpu:
            tasks_per_node = per_node * per_gpu
        elif per_task:
            tasks_per_node = ceil(per_node / per_task)
    if tasks and per_task and not per_node:
        gpus = gpus or tasks * per_task
    room = node_gpus or TASKS_OR_GPUS_PER_NODE
    most_tasks = tasks_per_node or max(1, room // per_task if per_task else TASKS_OR_GPUS_PER_NODE)

    if (fewest := asked("nodes")) is not None:
        most = job.most_nodes or fewest
        node_counts = [min(max(fewest, ceil((gpus or 1) / room)), most), most]
    elif gpus and per_node:
        node_counts = [max(job.named_nodes, ceil(gpus / per_node))]
    elif tasks and tasks_per_node:
        node_counts = [max(job.named_nodes, ceil(tasks / tasks_per_node))]
    elif job.named_nodes:
        node_counts = [max(job.named_nodes, ceil((gpus or 1) / room))]
    elif gpus:
        usual = node_gpus or max(_USUAL_GPUS, per_task or 1)
        node_counts = [ceil(gpus / usual), ceil(gpus / room), min(gpus, NODES)]
    elif tasks and per_node:
        usual = max(1, per_node // (per_task or 1))
        node_counts = [ceil(tasks / usual), ceil(tasks / most_tasks), min(tasks, NODES)]
    else:
        node_counts = [1]

    spreads = []
    for nodes in dict.fromkeys(min(size, tasks or size) for size in node_counts):
        limits.require(nodes, NODES, "nodes", "Check the numbers.")
        task_choices = _splits(tasks or nodes * (tasks_per_node or 1), nodes, most_tasks)
        if job.exclusive and not per_task:  # Slurm deals tasks evenly over whole nodes.
            task_choices = task_choices[:1]
        for task_counts in task_choices:
            if per_node:
                choices = [[per_node] * nodes]
            elif per_task:
                choices = [[per_task * number for number in task_counts]]
            elif per_gpu:
                choices = [[ceil(number / per_gpu) for number in task_counts]]
            else:
                choices = _splits(gpus or 0, nodes, room)
            spreads += [tuple(map(Share, each, each, task_counts)) for each in choices]
    require_possible(spreads[0], node_gpus)
    possible = [spread for spread in dict.fromkeys(spreads) if spread[0].gpus <= room]
    return [_as_held(spread, job, node_gpus) for spread in possible]


def _as_held(spread: Spread, job: Request, node_gpus: int | None) -> Spread:
    """--exclusive holds every GPU of a node, yet a step gets only those that were asked for."""
    shares = []
    for gpus, granted, tasks in spread:
        held = node_gpus if job.exclusive and node_gpus else gpus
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


def _narrowed(spread: Spread, job: Request, step: Request) -> list[Spread]:
    asked = step.counts.get
    tasks, tasks_per_node = asked("ntasks"), asked("ntasks-per-node")
    nodes = min(asked("nodes", len(spread)), tasks or len(spread))
    if asked("nodes", 1) > len(spread) and "nodes" in job.counts:
        raise OpenQuestion("srun asks for more nodes than the directives guarantee.")
    nodes = min(nodes, len(spread))
    inherited = [share.tasks for share in spread]
    if per_gpu := asked("ntasks-per-gpu"):
        raise OpenQuestion(NTASKS_PER_GPU_VARIES.format(per_gpu))
    total = tasks or (nodes * tasks_per_node if tasks_per_node else sum(inherited[:nodes]))
    inherits_count = "ntasks" in job.counts or "ntasks-per-node" in job.counts
    if not tasks and total != sum(inherited) and inherits_count:
        if nodes < len(spread):
            raise OpenQuestion(
                f"srun's options suggest {count(total, 'task')}, but it inherits "
                f"SLURM_NTASKS={sum(inherited)} from the directives. Give it --ntasks too."
            )
        # The inherited count beats srun's --ntasks-per-node.
        total, tasks_per_node = sum(inherited), None
    if nodes == len(spread) and total == sum(inherited) and not tasks_per_node:
        task_choices = [inherited]
    elif len(set(inherited[:nodes])) == 1:  # srun deals tasks evenly over nodes that are alike.
        task_choices = [even_split(total, nodes)]
    else:
        task_choices = _splits(total, nodes, tasks_per_node or TASKS_OR_GPUS_PER_NODE)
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


def require_possible(spread: Spread, node_gpus: int | None) -> None:
    fix = "Check the numbers."
    for what, numbers in ("GPUs", [s.gpus for s in spread]), ("tasks", [s.tasks for s in spread]):
        limits.require(sum(numbers), TASKS_OR_GPUS, what, fix)
        limits.require(max(numbers), TASKS_OR_GPUS_PER_NODE, f"{what} on a node", fix)
    if node_gpus and spread[0].gpus > node_gpus:
        raise ValueError(
            f"The script needs {spread[0].gpus} GPUs on a node, but gpus_per_node={node_gpus}, "
            "so Slurm would refuse it. Ask for more nodes or fewer GPUs."
        )


def require_accepted_job(job: Request) -> None:
    _require_consistent(job.command, job.counts, set(job.typed))
    if {"cpus-per-gpu", "cpus-per-task"} <= job.counts.keys():
        raise Refusal(f"{job.command} refuses --cpus-per-gpu together with --cpus-per-task.")
    asked = job.counts.get
    tasks = asked("ntasks") or asked("nodes", 0) * asked("ntasks-per-node", 1)
    gpus, per_task = asked("gpus"), asked("gpus-per-task")
    fixed_size = job.most_nodes == asked("nodes")
    if gpus and per_task and tasks and fixed_size and tasks * per_task != gpus:
        raise Refusal(
            f"{job.command} refuses --gpus={gpus} with --gpus-per-task={per_task} and "
            f"{count(tasks, 'task')}."
        )
    per_node, tasks_per_node = job.gpus_per_node, asked("ntasks-per-node")
    if per_node and per_task and tasks_per_node and tasks_per_node * per_task != per_node:
        raise Refusal(
            f"{job.command} refuses {count(per_node, 'GPU')} a node with "
            f"--gpus-per-task={per_task} and --ntasks-per-node={tasks_per_node}."
        )
    # srun ignores such an --ntasks-per-node, with a warning.
    room = (job.most_nodes or 0) * (tasks_per_node or 0)
    if job.command == "sbatch" and 0 < room < tasks:
        raise Refusal(
            f"sbatch refuses --ntasks={tasks}: --nodes and --ntasks-per-node allow {room:,}."
        )


def require_accepted_step(spreads: list[Spread], job: Request, step: Request) -> None:
    """srun inherits each option that it is not given, except --gres."""
    inherited = job.counts.keys() - step.counts.keys() - {"gres"}
    counts = {name: job.counts[name] for name in inherited} | step.counts
    typed = set(step.typed) | (inherited & job.typed.keys())
    _require_consistent("srun", counts, typed, " It inherits the directives' options.")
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


def _require_consistent(
    command: str, counts: dict[str, int], typed: set[str], source: str = ""
) -> None:
    for first, second in _EXCLUSIVE_PAIRS:
        if first in counts and second in counts:
            raise Refusal(f"{command} refuses --{first} together with --{second}.{source}")
    plain = [name for name in _GPU_OPTIONS if counts.get(name) and name not in typed]
    if typed and plain:
        raise Refusal(
            f"{command} refuses --{min(typed)}, which names a GPU model, together with "
            f"--{plain[0]}, which does not.{source}"
        )
