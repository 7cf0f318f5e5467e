"""`jaxviz doctor`: this process's devices, its launch, and its copies."""

import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from jaxviz.checks.report import Finding, Report
from jaxviz.checks.transfers import check_transfers
from jaxviz.cluster.environment import visible_gpus
from jaxviz.cluster.task import check_environment, is_launched
from jaxviz.hardware import machine
from jaxviz.placement.devices import as_device
from jaxviz.text import count

PARTS = ("launch", "transfers")
_DEVICE_FILES = Path("/dev")


def examine(skip: Collection[str], as_json: bool) -> tuple[str, bool]:
    """What to print, and whether all is well."""
    found = machine.setup()
    gpus = sum(device.platform == "gpu" for device in found.accelerators)
    fallback = Report([] if found.accelerators else _cpu_fallback(os.environ))
    launch = None if "launch" in skip else check_environment(os.environ, gpus)
    probe = None if "transfers" in skip else check_transfers(progress=False)
    report = Report([f for part in (fallback, launch, probe) if part for f in part.findings])
    if not as_json:
        sections: dict[str, object] = {"Devices": found, "Launch": launch, "Transfers": probe}
        if fallback.findings:
            sections["Devices"] = f"{found}\n\n{fallback}"
        if launch and not is_launched(os.environ):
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


def _cpu_fallback(environ: Mapping[str, str]) -> list[Finding]:
    """The error of a process that has GPUs, given that JAX found none."""
    setting = "JAX_PLATFORMS" if environ.get("JAX_PLATFORMS") else "JAX_PLATFORM_NAME"
    chose_cpu = environ.get(setting, "").startswith("cpu")
    gpus = visible_gpus(environ)
    if gpus is None and not chose_cpu:
        # A job's cgroup leaves the files of other jobs' GPUs in place, but denies access.
        gpus = sum(os.access(file, os.W_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*"))
    if not gpus:
        return []
    message = f"This process is given {count(gpus, 'GPU')}, but JAX would compute on the CPU."
    if chose_cpu:
        fix = f"Unset {setting}, which chooses the CPU."
    else:
        fix = (
            'Install JAX for the GPU, as in pip install "jax[cuda12]". If it is installed, '
            "JAX_PLATFORMS=cuda makes JAX raise the reason why it does not start."
        )
    return [Finding("cpu-fallback", "error", (), message, fix)]
