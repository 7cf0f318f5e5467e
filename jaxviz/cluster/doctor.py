"""`jaxviz doctor`: this process's devices, its launch as its variables tell it, and its copies."""

import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path

import jax

from jaxviz.checks.report import Finding, Report
from jaxviz.checks.transfers import check_transfers
from jaxviz.cluster import environment, fixes, launch
from jaxviz.cluster.environment import OPEN_MPI_RANK, visible_gpus
from jaxviz.hardware import machine
from jaxviz.placement.devices import as_device
from jaxviz.text import count, ranges

PARTS = ("launch", "transfers")
_DEVICE_FILES = Path("/dev")
_HYDRA_RANK = "MPI_LOCALRANKID"  # From the mpirun of MPICH and Intel MPI.


def examine(skip: Collection[str], as_json: bool) -> tuple[str, bool]:
    """What to print, and whether all is well."""
    found = machine.setup()
    gpus = sum(device.platform == "gpu" for device in found.accelerators)
    fallback = Report([] if found.accelerators else _cpu_fallback(os.environ))
    started = None if "launch" in skip else check_environment(os.environ, gpus)
    probe = None if "transfers" in skip else check_transfers(progress=False)
    report = Report([f for part in (fallback, started, probe) if part for f in part.findings])
    if not as_json:
        sections: dict[str, object] = {"Devices": found, "Launch": started, "Transfers": probe}
        if fallback.findings:
            sections["Devices"] = f"{found}\n\n{fallback}"
        if started and not _is_launched(os.environ):
            sections["Launch"] = "Not in a Slurm job, nor under mpirun."
        texts = [f"== {name} ==\n{body or 'Skipped.'}" for name, body in sections.items()]
        return "\n\n".join(texts), report.ok
    document = {
        "ok": report.ok,
        "skipped": sorted(skip),
        "devices": [
            {**as_device(d)._asdict(), "kind": d.device_kind, "simulated": d in found.simulated}
            for d in (*found.accelerators, *found.simulated)
        ],
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
        "transfers": [
            {**t._asdict(), "source": str(t.source), "destination": str(t.destination)}
            for t in (probe.transfers if probe else ())
        ],
    }
    return json.dumps(document), report.ok


def _is_launched(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in ("SLURM_JOB_ID", OPEN_MPI_RANK, _HYDRA_RANK))


def check_environment(environ: Mapping[str, str], gpus: int = 0) -> Report:
    """What a bare `jax.distributed.initialize()` would do in the process with these variables.

    `gpus` is how many JAX found, which counts where no variable lists them.
    """
    if not _is_launched(environ):
        return Report()
    if problem := _undetected_mpi(environ):
        return Report([Finding("mpi-undetected", "error", (), problem, fixes.USE_MPI4PY)])
    under_mpirun = OPEN_MPI_RANK in environ
    listed = visible_gpus(environ) is not None
    if gpus and not listed:
        environ = {**environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    seen = visible_gpus(environ)
    if "SLURM_STEP_NODELIST" not in environ and not under_mpirun:
        nodes = environ.get("SLURM_JOB_NUM_NODES", environ.get("SLURM_NNODES", "1"))
        tasks = int(environ.get("SLURM_NTASKS", "1"))
        rewrite = fixes.rewrite_counts(seen, environment.IDS_VARIABLE in environ)
        return Report([fixes.no_srun_finding(int(nodes), tasks, rewrite)])
    if not seen:
        return Report()  # A job on CPUs or TPUs, or GPUs that Slurm does not manage.
    task, tasks = environment.local_task(environ)
    chosen = environment.ids_in(environ.get(environment.IDS_VARIABLE, ""))
    ids = set(chosen or [task])
    cause = launch.MPIRUN_DEFAULT if under_mpirun else launch.SLURM_DEFAULT
    if chosen:
        cause = f"{environment.IDS_VARIABLE} names {ranges(chosen)}."
    elif _is_alone(environ):
        cause += f" {launch.ONE_PROCESS}"
    on_node = int(environ.get("SLURM_GPUS_ON_NODE", seen))
    try:
        right = environment.local_device_ids(environ) or []
    except ValueError:
        right = []
    bound = tasks > 1 and seen < on_node
    if _is_alone(environ) and not chosen:
        fix = fixes.keep_one_process(seen, "mpirun" if under_mpirun else "srun")
    elif right and listed and not bound:
        fix = (
            f"Call {fixes.ADAPTIVE_CALL}, which is {right} in this process. "
            "doctor cannot see that call, so then give it --skip=launch."
        )
    elif under_mpirun and "SLURM_GPUS_PER_TASK" in environ:
        # Slurm's task is mpirun's daemon, so all of a node's processes share one task's GPUs.
        fix = fixes.rewrite_counts(tasks, bool(chosen)).task_per_gpu
    elif under_mpirun:
        fix = f"Start one process for each GPU, with mpirun -N {on_node}."
        if chosen:
            fix += f" Unset {environment.IDS_VARIABLE}."
    else:
        fix = fixes.rewrite_counts(on_node, bool(chosen)).task_per_gpu
    facts = (
        f"This process is one of {count(tasks, 'task')} on its node and sees {count(seen, 'GPU')}"
    )
    if max(ids) >= seen:
        message = f"{facts}, but asks for GPU {max(ids)}. {cause} {launch.IDS_FROM_ZERO}"
        return Report([Finding("missing-gpu", "error", (), message, fix)])
    if (not listed or "SLURM_GPUS_ON_NODE" in environ) and len(ids) * tasks > on_node:
        message = f"{facts}. The node's {count(on_node, 'GPU')} cannot give each task {len(ids)}."
        return Report([Finding("missing-gpu", "warning", (), f"{message} {cause}", fix)])
    if len(ids) < len(right):
        message = f"{facts}. It would use {len(ids)} where {len(right)} are its share. {cause}"
        return Report([Finding("idle-gpus", "warning", (), message, fix)])
    return Report([Finding("bound-gpus", "note", (), launch.BOUND_GPUS, fix)] if bound else [])


def _is_alone(environ: Mapping[str, str]) -> bool:
    if OPEN_MPI_RANK in environ:
        return environ.get("OMPI_COMM_WORLD_SIZE") == "1"
    return environ.get("SLURM_STEP_TASKS_PER_NODE") == "1"


def _undetected_mpi(environ: Mapping[str, str]) -> str | None:
    """Why this JAX cannot tell which of mpirun's processes it is."""
    if OPEN_MPI_RANK not in environ:
        return "JAX detects no MPI but Open MPI by itself." if _HYDRA_RANK in environ else None
    if "OMPI_MCA_orte_hnp_uri" in environ:  # Open MPI 4 and older set this.
        return None
    if jax.__version_info__ >= (0, 11, 2) and find_spec("mpi4py"):
        return None
    return f"This is Open MPI 5 or newer, with JAX {jax.__version__}. {launch.OPEN_MPI_5}"


def _cpu_fallback(environ: Mapping[str, str]) -> list[Finding]:
    """The error of a process that has GPUs, given that JAX found none."""
    settings = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME")
    chose_cpu = [name for name in settings if environ.get(name, "").startswith("cpu")]
    gpus = visible_gpus(environ)
    if gpus is None and not chose_cpu:
        # A job's cgroup leaves the files of other jobs' GPUs in place, but denies access.
        gpus = sum(os.access(file, os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*"))
    if not gpus:
        return []
    message = f"This process is given {count(gpus, 'GPU')}, but JAX would compute on the CPU."
    if chose_cpu:
        fix = f"Unset {' and '.join(chose_cpu)}, by which the CPU is chosen."
    else:
        fix = (
            'Install JAX for the GPU, as in pip install "jax[cuda12]". If it is installed, '
            "JAX_PLATFORMS=cuda makes JAX raise the reason why it does not start."
        )
    return [Finding("cpu-fallback", "error", (), message, fix)]
