"""Fix an sbatch script. An answer is right if the same program uses all of the same GPUs."""

from typing import Any

from jaxviz.cluster import sbatch, shell
from jaxviz.cluster.launch import check_launch
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

_GPUS_PER_NODE, _GPUS = 4, 16
_START = """#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
srun --gpus-per-task=1 python train.py
"""


def sbatch_script() -> Exercise:
    return Exercise(_judge, start=_START, picture=check_launch(_START, _GPUS_PER_NODE).figure())


def _judge(script: Any) -> Verdict:
    require(script, str, "the whole script as text")
    if not script.lstrip().startswith("#!"):
        return Verdict(False, "sbatch refuses a script whose first line is not like #!/bin/bash.")
    report = check_launch(script, _GPUS_PER_NODE)
    passed = False
    if report.allocated not in (None, _GPUS):
        hint = f"The job must get {_GPUS} GPUs, and yours gets {report.allocated:,}."
    elif report.findings:  # Notes too: they mark what the check had to leave open or assume.
        hint = f"{report.summary}. {report.findings[0].message}"
    elif not _starts_training(script):
        hint = "The script must still start train.py with srun."
    else:
        passed, hint = True, f"{report.summary}, as predicted from the script's text."
    return Verdict(passed, hint, report.figure())


def _starts_training(script: str) -> bool:
    for command in shell.commands(script, (), sbatch.SCRIPT_CHARACTERS):
        names = {word.rpartition("/")[2] for word in " ".join(command.words).split()}
        if "srun" in names and names & {"train.py", "train"}:
            return True
    return False
