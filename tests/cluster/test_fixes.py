"""Each fix is pasted into its script, and the fault must go.

The mended script was run on a real Slurm. JAX's own `initialize` then reads each task's variables,
and there must be one training that has every GPU.
"""

import json
import re
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxviz as jv
from jaxviz.cluster import slurm
from jaxviz.cluster.doctor import _cpu_fallback, check_environment
from jaxviz.workshop import cluster
from tests.cluster.replay import HEALTHY_RUN, RUNS, initialize, processes, recorded, replay
from tests.cluster.scripts import HEALTHY, UNCLEAR, codes, script
from tests.helpers import output_of, python

pytestmark = pytest.mark.once

IDS = "JAX_LOCAL_DEVICE_IDS"
SRUN, PYTHON = "srun python a.py", "python a.py"
# The task, CPU and GPU options, which a fix replaces.
REPLACED = re.compile(
    r"(?<!\S)(-[NnGc] ?\d+|--(nodes|ntasks|gpus|gres|gpu-bind|cpus)[\w-]*=(\$\(\(.*?\)\)|\S+))"
    r"|(?<!\S)(-n \$\(\(.*?\)\)|-np \d+|--map-by \S+)"
)


def without_options(text):
    return "\n".join(" ".join(line.split()) for line in REPLACED.sub("", text).splitlines())


def pasted(directives, body, fix):
    """The script after a user has followed the fix, up to any alternative that it offers."""
    fix = re.split("\nOr|\nOnly if", fix)[0]
    if fix.startswith("Start the program with srun"):
        body = body.replace(PYTHON, SRUN)
    if f"or {IDS}" in fix:
        body = re.sub(rf"(export |-x |,)?{IDS}(=[\w$,]+|=\"[\d,]+\";)?\s??", "", body).strip()
        directives = re.sub(rf",{IDS}=\d+", "", directives)
    if options := re.findall("#SBATCH (.*)|GPU options:\n(--.*)", fix):
        new = " ".join(map("".join, options))
        body = without_options(re.sub("#SBATCH.*\n", "", body))
        if "Give srun these" in fix:
            return "", body.replace("srun", f"srun {new}")
        return f"{new} {without_options(directives)}".strip(), body
    if "Give srun --export=ALL" in fix:
        body = re.sub(r"srun( --export=\S+)?", "srun --export=ALL", body)
    for line in re.findall("`(export .*)`", fix):
        body = re.sub("(?m)^(?=srun|mpirun)", f"{line}\n", body)
    for value in re.findall(rf"Set {IDS} to ([\d,]+)", fix):
        body = re.sub(rf"{IDS}=[\d,]+", f"{IDS}={value}", body)
    return directives, body


def advised_ids(fix):
    """What the fix passes as local_device_ids, as a function of a process's variables."""
    [argument] = re.findall(r"initialize\(local_device_ids=(.*?\)?)\)[.,]", fix)
    return jv.local_device_ids if argument[0] != "[" else lambda environ: json.loads(argument)


def check(directives, body, **options):
    return jv.check_launch(script(directives, body), 8, **options)


def only_finding(directives, body, **options):
    [finding] = check(directives, body, **options).findings
    return finding


# Mended scripts were run on Slurm 22.05, which refuses fewer --nodes than a job names.
MENDABLE = [run for run in RUNS if not run["directives"].startswith("-w n1,n2 -N1")]


@pytest.mark.parametrize("run", MENDABLE, ids=lambda run: f"{run['directives']} {run['body']}")
def test_the_fixes_for_recorded_scripts(run):
    job = run["directives"], run["body"]
    before = check(*job)
    for finding in before.findings:
        if "Or keep the script" in finding.fix and "said" not in run and before.used:
            assert replay(run, advised_ids(finding.fix)) == HEALTHY_RUN
        mended = pasted(*job, finding.fix)
        if mended == job:  # It says to look, or that nothing is needed.
            assert finding.severity == "note" or finding.code == UNCLEAR
            continue
        after = recorded(*mended)
        assert replay(after, joins=not mended[1].startswith(PYTHON)) == HEALTHY_RUN
        if "Tasks that do not call it" not in finding.fix and len(run.get("nodes", "")) == 1:
            assert replay(after, joins=False) == HEALTHY_RUN
        assert check(*mended).ok
        if "dropped-nodes" in codes(before):
            assert len(after["nodes"]) == 2
        elif before.allocated:
            assert after["gpus"] == before.allocated


def test_the_replay_shows_each_fault():
    assert replay(recorded("-N2 --gres=gpu:4", "srun --ntasks=$SLURM_NNODES python a.py")).idle == 6
    assert replay(recorded(HEALTHY, "srun --gpus-per-task=1 python a.py")).clashes == 6
    assert replay(recorded("--gres=gpu:4 --ntasks-per-node=4", SRUN), joins=False).trainings == 4
    with pytest.raises(ValueError, match="coordinator_address"):
        replay(recorded(HEALTHY, PYTHON))


@pytest.mark.parametrize("gpus", ["--gres=gpu:4", "--gpus-per-task=1"])
def test_one_process_with_spare_tasks_stays_one_training(gpus):
    job = f"{gpus} --ntasks-per-node=4", PYTHON
    assert check(*job).ok
    fix = only_finding(*job).fix
    directives, body = pasted(*job, fix)
    assert (body, "--cpus-per-task=4" in directives) == (PYTHON, True)
    assert replay(recorded(directives, body), joins=False) == HEALTHY_RUN
    assert replay(recorded(directives, SRUN), advised_ids(fix)) == HEALTHY_RUN


def test_one_task_that_calls_initialize_without_srun():
    fix = only_finding("-N1 -n1 --gres=gpu:4", PYTHON).fix
    assert replay(recorded("-N1 -n1 --gres=gpu:4", SRUN), advised_ids(fix)) == HEALTHY_RUN


@pytest.mark.parametrize(
    "job",
    [
        ("-N1 -n1 --gres=gpu:4", SRUN),
        ("", "srun -c2 --gres=gpu:a100:4 python a.py"),
        ("-N1 -n1 --gres=gpu:4 --export=PATH,SLURM_CONF", SRUN),
        ("-N1 -n1 --gres=gpu:4", f"export {IDS}=0\n{SRUN}"),
    ],
)
def test_the_fix_for_one_process_suits_any_program(job):
    assert replay(recorded(*job)).idle == 3
    after = recorded(*pasted(*job, only_finding(*job).fix))
    assert replay(after) == replay(after, joins=False) == HEALTHY_RUN


def test_one_process_that_passes_too_few_ids():
    job = "-N1 -n1 --gres=gpu:4", SRUN
    fix = only_finding(*job, local_device_ids=0).fix
    assert replay(recorded(*job), advised_ids(fix)) == HEALTHY_RUN


@pytest.mark.parametrize("directives", ["-N2 -n1 --gres=gpu:4", HEALTHY])
def test_a_job_can_shrink_to_its_one_process(directives):
    [option] = re.findall(r"write (--nodes=1)\b", check(directives, PYTHON).findings[0].fix)
    mended = directives.replace("-N2", option), PYTHON
    assert check(*mended).ok
    assert "warned" not in recorded(*mended)
    assert replay(recorded(*mended), joins=False) == HEALTHY_RUN


def test_a_variable_that_is_lost_twice_gets_both_remedies():
    job = "-N2 --gres=gpu:4 --export=PATH,SLURM_CONF", f"{IDS}=0,1,2,3\n{SRUN}"
    finding = only_finding(*job)
    assert "#SBATCH" not in finding.fix
    assert replay(recorded(*pasted(*job, finding.fix))) == HEALTHY_RUN


def test_unbound_gpus_show_each_task_its_peers():
    job = HEALTHY, "srun --gpus-per-task=1 python a.py"
    assert "keep the script" not in only_finding(*job).fix
    note = only_finding(*job, local_device_ids=0)
    assert (note.code, "without local_device_ids" in note.fix) == ("bound-gpus", True)
    after = recorded(*pasted(*job, note.fix))
    assert replay(after) == HEALTHY_RUN
    assert {environ["CUDA_VISIBLE_DEVICES"] for _, environ in processes(after)} == {"0,1,2,3"}


def test_the_fixes_for_options_that_are_missing_misplaced_or_at_odds():
    tasks = "-N2 --ntasks-per-node=4"
    [finding] = jv.check_launch(script(f"{tasks} --ntasks-per-gpu=1")).findings
    assert (finding.code, finding.fix) == ("launch-refused", "Remove one of these options.")
    [finding] = jv.check_launch(script(tasks)).findings
    assert finding.fix.startswith("Write --gpus-per-node in the directives")
    assert replay(recorded(f"{tasks} --gpus-per-node=4", SRUN)) == HEALTHY_RUN
    [finding] = jv.check_launch(f"srun {tasks} {PYTHON}").findings
    assert finding.fix.startswith("Write --gpus-per-node on the srun line")
    assert replay(recorded("", f"srun {tasks} --gpus-per-node=4 {PYTHON}")) == HEALTHY_RUN
    late = "-N2 --gres=gpu:4", f"cd .\n#SBATCH --ntasks-per-node=4\n{SRUN}"
    assert replay(recorded(*late)).idle == 6
    assert "move it above the first command" in check(*late).findings[-1].fix
    assert replay(recorded("-N2 --gres=gpu:4\n--ntasks-per-node=4", f"cd .\n{SRUN}")) == HEALTHY_RUN


def test_open_mpi_5_is_mended_by_srun_or_by_mpi4py(monkeypatch):
    finding = only_finding(HEALTHY, "module load openmpi/5.0.3\nmpirun python a.py")
    assert "start the program with srun" in finding.fix
    assert replay(recorded(HEALTHY, SRUN)) == HEALTHY_RUN

    run = recorded(
        "-N1 --ntasks-per-node=4 --gres=gpu:4", "mpirun --bind-to none -np 4 python a.py"
    )
    [method] = re.findall('cluster_detection_method="(.*?)"', finding.fix)
    for rank, (_, environ) in enumerate(processes(run)):
        del environ["OMPI_MCA_orte_hnp_uri"]  # Open MPI 5 does not set it.
        with pytest.raises((ValueError, RuntimeError), match=r"coordinator_address|mpi4py"):
            initialize(environ)
        world = Mock(Get_rank=lambda rank=rank: rank, Get_size=lambda: 4)
        world.bcast.return_value, world.Split_type.return_value = "127.0.0.1:1", world
        stand_in = Mock(__spec__=ModuleSpec("mpi4py", None), MPI=Mock(COMM_WORLD=world))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "mpi4py", stand_in)
            assert initialize(environ, cluster_detection_method=method) == (4, [rank])


@pytest.mark.parametrize(
    "run",
    [run for run in RUNS if "nodes" in run and not run["body"].startswith(PYTHON)],
    ids=lambda run: f"{run['directives']} {run['body']}",
)
def test_the_fixes_of_doctor_in_recorded_tasks(run):
    """doctor sees only its step, so GPUs that the job holds outside the step stay idle."""
    everyone = [environ for _, environ in processes(run)]
    fixes = {f.fix for environ in everyone for f in check_environment(environ).findings}
    # Where one node has too many tasks, its advice on the job's options goes before any call.
    for fix in [fix for fix in fixes if "Ask for" in fix] or fixes:
        if fix.startswith("Call"):
            in_step = {
                (node, gpu)
                for node, environ in processes(run)
                for gpu in environ["CUDA_VISIBLE_DEVICES"].split(",")
            }
            assert replay(run | {"gpus": len(in_step)}, advised_ids(fix)) == HEALTHY_RUN
        elif fix.startswith("Add"):
            after = recorded("-N1 -n1 --gres=gpu:4", pasted("", SRUN, fix)[1])
            assert replay(after) == replay(after, joins=False) == HEALTHY_RUN
        else:
            [options] = re.findall(r"Ask for (.*), and bind no GPUs", fix)
            assert replay(recorded(f"-N2 {options}", SRUN)) == HEALTHY_RUN
            assert (IDS in fix) == (IDS in everyone[0])


def test_the_fixes_of_doctor_without_srun():
    [(_, environ)] = processes(recorded(HEALTHY, PYTHON))
    [error] = check_environment(environ | {"SLURM_NNODES": "2", "SLURM_NTASKS": "8"}).findings
    [options] = re.findall(r"^Start the program with srun.*Ask for (.*), and bind", error.fix)
    assert replay(recorded(f"-N2 {options}", SRUN)) == HEALTHY_RUN
    [note] = check_environment(environ | {"SLURM_NNODES": "1", "SLURM_NTASKS": "4"}).findings
    [options] = re.findall(r"one task, with (.*) and the same CPUs", note.fix)
    assert replay(recorded(options, PYTHON), joins=False) == HEALTHY_RUN
    assert replay(recorded(options, SRUN), advised_ids(note.fix)) == HEALTHY_RUN


def test_the_fix_of_doctor_under_mpirun_where_no_variable_lists_the_gpus():
    _, environ = next(processes(recorded(HEALTHY, "mpirun -np 2 python a.py")))
    del environ["CUDA_VISIBLE_DEVICES"], environ["SLURM_GPUS_ON_NODE"]
    [finding] = check_environment(environ, gpus=4).findings
    [command] = re.findall(r"mpirun -N \d+", finding.fix)
    assert replay(recorded(HEALTHY, f"{command} {PYTHON}")) == HEALTHY_RUN


@pytest.mark.slow
def test_once_the_cpu_is_not_chosen_jax_takes_its_accelerator():
    """A backend of CPU devices, registered as a plugin would be, stands in for the GPU."""
    code = """
import jax, jax.extend.backend
from jax._src import xla_bridge
stand_in = xla_bridge.make_cpu_client()
jax.extend.backend.register_backend_factory("stand_in", lambda: stand_in, priority=1000)
print(jax.devices()[0].client is stand_in)
"""
    chosen = {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "cpu"}
    [finding] = _cpu_fallback(chosen | {"CUDA_VISIBLE_DEVICES": "0"})
    unset = dict.fromkeys(re.findall(r"JAX_\w+", finding.fix), "")
    jobs = [python(code, **chosen), python(code, **chosen | unset)]
    assert [output_of(job).split()[-1] for job in jobs] == ["False", "True"]


def cpus(text):
    job = slurm.read_script(text).job
    return job.counts.get("cpus-per-task", 1) * slurm.tasks_in(slurm.job_spreads(job, 8)[0])


@given(st.integers(1, 5), st.integers(1, 8), st.integers(1, 8), st.integers(1, 32), st.booleans())
def test_a_fix_keeps_the_gpus_and_cpus(nodes, tasks, gpus, each, bind):
    _, *lines, body = cluster.script(nodes, tasks, gpus, bind=bind).splitlines()
    directives = " ".join([*(line.removeprefix("#SBATCH ") for line in lines), f"-c{each}"])
    report = jv.check_launch(script(directives, body))
    assert report.ok == (tasks == gpus and (gpus == 1 or not bind))
    for finding in report.findings:
        fixed = script(*pasted(directives, body, finding.fix))
        after = jv.check_launch(fixed)
        assert (after.allocated, after.used, codes(after)) == (nodes * gpus, nodes * gpus, [])
        # What does not divide is rounded down, so that the job still fits on its nodes.
        new_tasks = after.nodes[0].tasks
        assert cpus(fixed) == nodes * new_tasks * max(1, tasks * each // new_tasks)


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
    after = jv.check_launch(script(*pasted(directives, SRUN, fix)))
    assert (after.allocated, after.used, codes(after)) == (before.allocated, before.allocated, [])
