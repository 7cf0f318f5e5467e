"""Each fix is pasted into its script, and the finding must go."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxviz as jv
from jaxviz.cluster import slurm
from jaxviz.workshop import cluster
from tests.cluster.scripts import HEALTHY, SRUN, codes, script
from tests.cluster.test_recorded import RUNS

pytestmark = pytest.mark.once

IDS = "JAX_LOCAL_DEVICE_IDS"


def pasted(text, fix):
    if directives := re.findall("#SBATCH (.*)", fix):
        kept = re.findall(r"--exclusive(?!=)|-w \S+(?!.* -N)", text.split("\n")[1])
        launcher = "mpirun" if "mpirun's" in fix else "srun"
        return script("\n".join(kept + directives), f"{launcher} python train.py")
    if "Start the program with srun" in fix:
        return text.replace("\npython", "\nsrun python")
    if "Give srun --export=ALL" in fix:
        text = re.sub(r"srun( --export=\S+)?", "srun --export=ALL", text)
    for line in re.findall("`(export .*)`", fix):
        text = text.replace("\nsrun", f"\n{line}\nsrun")
    return text


def cpus(text):
    job = slurm.read_script(text).job
    spread = slurm.job_spreads(job, 8)[0]
    if per_gpu := job.counts.get("cpus-per-gpu"):
        return per_gpu * slurm.gpus_in(spread)
    return job.counts.get("cpus-per-task", 1) * slurm.tasks_in(spread)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['directives']} {run['body']}")
def test_the_fixes_for_recorded_scripts(run):
    text = script(run["directives"], run["body"])
    before = jv.check_launch(text, 8)
    for finding in before.findings:
        if finding.severity != "note" or "#SBATCH" in finding.fix:
            after = jv.check_launch(pasted(text, finding.fix), 8)
            assert finding.code not in codes(after)
            assert after.allocated == before.allocated
            if finding.code != "no-srun":
                assert after.ok
                assert after.used == after.allocated


@given(st.integers(1, 5), st.integers(1, 8), st.integers(1, 8), st.integers(1, 32), st.booleans())
def test_a_fix_keeps_the_gpus_and_cpus(nodes, tasks, gpus, each, bind):
    text = cluster.script(nodes, tasks, gpus, bind=bind)
    text = text.replace("srun", f"#SBATCH --cpus-per-task={each}\nsrun")
    report = jv.check_launch(text)
    assert report.ok == (tasks == gpus and (gpus == 1 or not bind))
    for finding in report.findings:
        fixed = pasted(text, finding.fix)
        after = jv.check_launch(fixed)
        assert (after.allocated, after.used, codes(after)) == (nodes * gpus, nodes * gpus, [])
        # What does not divide is rounded down, so that the job still fits on its nodes.
        assert cpus(fixed) == nodes * gpus * max(1, tasks * each // gpus)
        for argument in re.findall(r"local_device_ids=(.*)\)\.", finding.fix):
            ids = json.loads(argument) if argument[0] == "[" else jv.local_device_ids
            assert not jv.check_launch(text, local_device_ids=ids).findings


@pytest.mark.parametrize(
    ("directives", "kept"),
    [
        ("-N2 --gres=gpu:a100:2", "--gpus-per-node=a100:2"),
        ("-N2 --gres=gpu:a100:3,gpu:v100", "--gpus-per-node=a100:3,v100:1"),
        ("-N2 --gres=gpu:4 -c32", "--cpus-per-task=8"),
        ("-N2 --gres=gpu:4 --cpus-per-gpu=6", "--cpus-per-gpu=6"),
        ("-N2 -n2 --gpus=h100:5", "--gpus-per-task=h100:1"),
    ],
)
def test_a_fix_keeps_what_was_asked_for(directives, kept):
    before = jv.check_launch(script(directives))
    fix = before.findings[0].fix
    assert kept in fix
    after = jv.check_launch(pasted(script(directives), fix))
    assert (after.allocated, after.used, codes(after)) == (before.allocated, before.allocated, [])


def test_a_variable_that_is_lost_twice_gets_both_remedies():
    text = script("-N2 --gres=gpu:4 --export=NONE", f"{IDS}=0,1,2,3\n{SRUN}")
    [finding] = jv.check_launch(text).findings
    assert "not exported" in finding.message
    assert "#SBATCH" not in finding.fix
    assert jv.check_launch(pasted(text, finding.fix)).used == 8


def test_the_fixes_that_are_not_directives():
    under_mpi = script(HEALTHY, "module load openmpi/5.0.3\nmpirun python train.py")
    [finding] = jv.check_launch(under_mpi).findings
    assert "start the program with srun" in finding.fix
    assert not jv.check_launch(under_mpi.replace("mpirun", "srun")).findings
    [finding] = jv.check_launch(script("-N2 --ntasks-per-node=4 --ntasks-per-gpu=1")).findings
    assert (finding.code, finding.fix) == ("launch-refused", "Remove one of them.")
    [finding] = jv.check_launch(script("-N2 --ntasks-per-node=4")).findings
    assert "Write --gpus-per-node" in finding.fix
    assert not jv.check_launch(script("-N2 --ntasks-per-node=4 --gpus-per-node=4")).findings


def test_ids_are_advised_only_for_unbound_gpus():
    [finding] = jv.check_launch(script("-N2 --gres=gpu:2")).findings
    assert "initialize(local_device_ids=[0, 1])" in finding.fix
    bound = script("-N2 --ntasks-per-node=4 --gpus-per-task=1")
    [finding] = jv.check_launch(bound).findings
    assert "keep the script" not in finding.fix
    [note] = jv.check_launch(bound, local_device_ids=0).findings
    assert (note.code, note.severity) == ("bound-gpus", "note")
    assert not jv.check_launch(pasted(bound, note.fix)).findings
