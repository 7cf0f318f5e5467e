"""The options of sbatch and srun that decide which task gets which GPU."""

import re
import shlex
import textwrap
from dataclasses import dataclass, field
from math import prod

from jaxviz import limits
from jaxviz.cluster.shell import SCRIPT_CHARACTERS

# docs/cluster.md states the same numbers.
NODES = 32_768
TASKS_OR_GPUS = 262_144
TASKS_OR_GPUS_PER_NODE = 512

_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus", "c": "cpus-per-task", "w": "nodelist"}
_ALIASES = {"tasks-per-node": "ntasks-per-node"}
_PER_NODE = ("ntasks-per-node", "gpus-per-node", "gres", "gpus-per-task", "ntasks-per-gpu")
_UNMODELLED = ("gpus-per-socket", "ntasks-per-socket", "multi-prog", "het-group", "nodefile")
_TEXTS = ("gpu-bind", "tres-per-task", "tres-bind", "export", "exclusive", "overcommit", "wrap")
_READ = (*_SHORT.values(), *_PER_NODE, *_TEXTS, "cpus-per-gpu")
# Options whose value, if they have one, is never the next word.
_SHORT_FLAGS = "EHIkKlOQsuvXZ"
_FLAGS = (
    *("bcast", "compress", "contiguous", "disable-status", "exact", "exclusive", "hold", "label"),
    *("immediate", "kill-on-bad-exit", "multi-prog", "nice", "no-kill", "overcommit", "overlap"),
    *("oversubscribe", "preserve-env", "propagate", "pty", "quiet", "unbuffered", "verbose"),
    *("container-mount-home", "no-container-mount-home", "container-writable"),
    *("container-remap-root", "no-container-remap-root", "no-container-entrypoint"),
)

Options = list[tuple[str, str]]


@dataclass
class Request:
    """The options of the directives or of one launcher. `counts` and `typed` go by long name.

    `typed` holds those GPU options that name a model, as in "a100:4".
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

    @property
    def gpus_per_node(self) -> int | None:
        """Given both options, Slurm goes by --gres."""
        return self.counts.get("gres", self.counts.get("gpus-per-node"))

    def apply(self, name: str, value: str) -> None:
        if name in _UNMODELLED or (name == "nodelist" and "/" in value):
            self.unknown.append(f"--{name} is not modelled.")
        elif name == "nodes":
            sizes = [number(name, size) for size in re.split("[-,]", value.partition(":")[0])]
            self.counts[name], self.most_nodes = min(sizes), max(sizes)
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
            self.counts[name] = number(name, value)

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
        self.counts[name] = sum(number(name, entry[-1], least=0) for entry in entries)
        self.typed.pop(name, None)
        text = ",".join(map(":".join, entries))
        if re.fullmatch(r"([\w.-]+:\d+(,|$))+", text):
            self.typed[name] = text


def parse(words: list[str], until_command: bool) -> tuple[Options, list[str]]:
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


def number(name: str, value: str, least: int = 1) -> int:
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


@dataclass(frozen=True)
class Script:
    """`body` is what the shell runs. `remarks` change no count."""

    job: Request
    body: str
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
            found = parse(words, until_command=False)[0]
            if started or line[0] != "#":
                if found:
                    why = "follows the first command" if started else "is indented"
                    remarks.append(f"sbatch ignores line {number}, which {why}.")
            elif words[:1] in (["hetjob"], ["packjob"]):
                job.unknown.append("Heterogeneous jobs are not modelled.")
            else:
                for name, value in found:
                    job.apply(name, value)
                    if name == "wrap":
                        text += f"\n{value}"
        except ValueError as error:
            raise ValueError(f"Line {number}, {line.strip()[:80]!r}: {error}") from None
    return Script(job, text, tuple(remarks))
