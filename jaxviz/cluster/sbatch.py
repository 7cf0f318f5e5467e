"""What an sbatch script's directives ask Slurm for."""

import shlex
import textwrap
from dataclasses import dataclass

from jaxviz import limits
from jaxviz.cluster import options
from jaxviz.cluster.expansion import SCRIPT_CHARACTERS
from jaxviz.cluster.options import Request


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
            found = options.parse(words, until_command=False)[0]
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
