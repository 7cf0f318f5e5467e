"""`jaxviz doctor`: this process's devices, its launch, and its copies."""

import dataclasses
import json
import os
from collections.abc import Collection

from jaxviz.checks.report import Report
from jaxviz.checks.transfers import check_transfers
from jaxviz.cluster.task import check_environment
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
        sections: dict[str, object] = {"Devices": found, "Launch": launch, "Transfers": probe}
        if launch and "SLURM_JOB_ID" not in os.environ:
            sections["Launch"] = "Not in a Slurm job."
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
