"""The launch check against what real Slurm did with the same scripts."""

import pytest

import jaxviz as jv
from tests.cluster.replay import RUNS
from tests.cluster.scripts import HEALTHY, UNCLEAR, codes, script

pytestmark = pytest.mark.once

# The check leaves these open: the layout is Slurm's choice, or differs between its versions.
OPEN = {
    ("", "srun -N2 --gres=gpu:2 --ntasks-per-gpu=1 python a.py"),
    (HEALTHY, "srun -N1 python a.py"),
    (
        "-N2 --ntasks-per-node=1 --gpus-per-node=4",
        "export JAX_LOCAL_DEVICE_IDS=0,1,2,3\nsrun --gpus-per-task=1 python a.py",
    ),
    ("-N2 -n8 --gres=gpu:4", "srun python a.py"),
    ("-N2 --exclusive --gpus=4 --ntasks-per-node=2", "srun python a.py"),
    ("-N2 --gpus=8 --ntasks-per-node=4", "srun --gres=gpu:4 python a.py"),
    ("-N2 --gres=gpu:4 -c4", "srun --ntasks-per-gpu=1 python a.py"),
    ("-N2 --gres=gpu:4 --exclusive", "mpirun -np 8 python a.py"),
    ("-N2 --ntasks-per-node=4 --gpus-per-task=1", "mpirun -np 8 python a.py"),
}
# Here the check follows 24.11.
ONLY_OLD = {
    ("-N2 --gpus-per-node=4 --ntasks-per-node=4", "srun --gpus=4 python a.py"),
    ("-w n1,n2 -N1 --gres=gpu:4", "srun python a.py"),
}


def used_in(run):
    """JAX's rule, applied to what the tasks were given."""
    used = 0
    for node in run["nodes"]:
        taken = set()
        for local_id, task in enumerate(node.split()):
            seen, _, ids = task.partition("=")
            if seen == "-":  # Slurm named no GPUs. Without cgroups that hides none.
                seen = "01234567" if "--exclusive" in run["directives"] else ""
            wanted = map(int, ids.split(",")) if ids else [local_id]
            if run["body"].startswith("python"):
                wanted = range(len(seen))
            taken.update(seen[index] for index in wanted if index < len(seen))
        used += len(taken)
    return used


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['directives']} {run['body']}")
def test_the_check_agrees_with_slurm(run):
    job = run["directives"], run["body"]
    report = jv.check_launch(script(*job), gpus_per_node=8)
    severities = [finding.severity for finding in report.findings]
    if job in OPEN:
        assert report.used is None
        assert UNCLEAR in codes(report)
    elif job in ONLY_OLD and run["slurm"] == ["22.05"]:
        assert not report.ok
    elif "said" not in run:
        assert (report.allocated, report.used) == (run["gpus"], used_in(run))
        assert "launch-refused" not in codes(report)
        assert ("dropped-nodes" in codes(report)) == ("setting nnodes" in run.get("warned", ""))
    elif "More processors" in run["said"]:  # A cluster that gives whole nodes runs some of these.
        assert "launch-refused" in codes(report) or "refused unless" in str(report)
    elif "not available" in run["said"] or "--gres=none" in run["body"]:
        assert "error" in severities
    else:
        assert (codes(report), report.used) == (["launch-refused"], 0)
        assert str(report).startswith("The launch would be refused.")
