"""What a launch's counts rest on that its script does not settle, as notes."""

import re

from jaxviz.checks.report import Finding
from jaxviz.cluster import findings
from jaxviz.cluster.allocation import Spread, gpus_in, tasks_in
from jaxviz.cluster.options import Request
from jaxviz.cluster.steps import Step
from jaxviz.text import count

_LOADS_OPEN_MPI_5 = re.compile(r"^[ \t]*(module|ml) [^#\n]*openmpi[/-]5\b", re.I | re.M)


def about_the_script(body: str, step: Step, without_defaults: Step) -> list[Finding]:
    notes = list(map(findings.unclear, step.assumptions))
    if (step.request, step.ids) != (without_defaults.request, without_defaults.ids):
        message = "The counts hold for the script's defaults, which arguments or variables replace."
        notes.append(findings.assumed(message))
    if step.launcher != "mpirun":
        return notes
    if _LOADS_OPEN_MPI_5.search(body):
        message = f"The script loads Open MPI 5. {findings.OPEN_MPI_5}"
        return [*notes, Finding("mpi-undetected", "warning", (), message, findings.USE_MPI4PY)]
    message = f"mpirun is taken to be Open MPI 4. {findings.OPEN_MPI_5}"
    return [*notes, findings.assumed(message, "Run `mpirun jaxviz doctor` in the job to be sure.")]


def about_the_site(
    job: Request, step: Step, held: Spread, placed: Spread, hardware: int | None, replacement: str
) -> list[Finding]:
    """`held` is the job as the directives ask for it, and `placed` as the step lays it out."""
    if job.exclusive and not hardware:
        gpus = count(held[0].gpus, "GPU")
        message = f"--exclusive holds every GPU of a node, and a node is taken to have {gpus}."
        return [findings.assumed(message, "If it has more, pass gpus_per_node=.")]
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
    return [findings.assumed(message, replacement)]
