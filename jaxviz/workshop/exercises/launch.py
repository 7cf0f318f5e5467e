"""Fix an sbatch script. An answer is right if the same program uses all of the same GPUs."""

import re
from typing import Any

from jaxviz.cluster.environment import IDS_VARIABLE
from jaxviz.cluster.launch import LaunchReport, check_launch
from jaxviz.cluster.shell import Budget, Shell
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

_GPUS_PER_NODE, _GPUS = 4, 16
_BINDING = r"--(gpus-per-task|ntasks-per-gpu|gpu-bind(?![= ]none))([= ][\w:,]+)?"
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
        hint = f"{report.summary}. {_mistake(script, report) or report.findings[0].message}"
    elif not _starts_training(script):
        hint = "The script must still start train.py with srun."
    else:
        passed, hint = True, f"{report.summary}, as predicted from the script's text."
    return Verdict(passed, hint, report.figure())


def _mistake(script: str, report: LaunchReport) -> str | None:
    """The option that is to blame for a fault, where one is."""
    code = report.findings[0].code
    without_comments = re.sub(r"#(?!SBATCH).*", "", script)
    counted = code in ("idle-gpus", "missing-gpu") and IDS_VARIABLE not in without_comments
    if counted and (tasks := report.nodes[0].tasks) != _GPUS_PER_NODE:
        amount = "too few" if tasks < _GPUS_PER_NODE else "too many"
        return (
            f"There are {amount} tasks: {tasks} on a node with {_GPUS_PER_NODE} GPUs, and JAX "
            "gives each task one GPU."
        )
    if not (flag := re.search(_BINDING, without_comments)):
        return None
    if counted:
        return (
            f"{flag[0]} is the mistake. Each task then sees only its own GPU, as GPU 0, but JAX "
            "asks for the GPU with the task's number. Remove it."
        )
    return f"{report.findings[0].message} Remove {flag[0]}, which binds GPUs to tasks."


def _starts_training(script: str) -> bool:
    for command in Shell({}, True, Budget()).commands(script):
        names = {word.rpartition("/")[2] for word in " ".join(command.words).split()}
        if "srun" in names and names & {"train.py", "train"}:
            return True
    return False
