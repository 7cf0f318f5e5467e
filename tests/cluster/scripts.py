"""Short ways to write a job script and to read its report."""

import jaxviz as jv

SRUN = "srun python train.py"
IDLE, MISSING, NO_SRUN, UNCLEAR = "idle-gpus", "missing-gpu", "no-srun", "launch-unclear"
HEALTHY = "-N2 --ntasks-per-node=4 --gres=gpu:4"


def script(directives, body=SRUN):
    lines = "".join(f"#SBATCH {line}\n" for line in directives.splitlines())
    return f"#!/bin/bash\n{lines}{body}\n"


def codes(report):
    return [finding.code for finding in report.findings]


def outcome(directives, body=SRUN, **options):
    report = jv.check_launch(script(directives, body), **options)
    return report.allocated, report.used, codes(report)
