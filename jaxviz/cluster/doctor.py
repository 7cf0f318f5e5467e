"""`jaxviz doctor`: this process's devices, its launch, and its copies."""

import dataclasses
import json
import os
from collections.abc import Collection

from jaxviz.checks.report import Report
from jaxviz.checks.transfers import check_transfers
from jaxviz.cluster.launch import check_environment
from jaxviz.hardware import machine
from jaxviz.placement.devices import as_device

PARTS = ("launch", "transfers")


def examine(skip: Collection[str], as_json: bool) -> tuple[str, bool]:
    """What to print, and whether all is well."""
    launch = None if "launch" in skip else check_environment(os.environ)
    found = machine.setup()
    probe = None if "transfers" in skip else check_transfers(progress=False)
    report = Report([f for part in (launch, probe) if part for f in part.findings])
    if not as_json:
        if launch and "SLURM_JOB_ID" not in os.environ:
            launch_text = "Not in a Slurm job."
        else:
            launch_text = str(launch or "Skipped.")
        sections = {"Devices": found, "Launch": launch_text, "Transfers": probe or "Skipped."}
        return "\n\n".join(f"== {name} ==\n{body}" for name, body in sections.items()), report.ok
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
