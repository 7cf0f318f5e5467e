import json
from unittest.mock import Mock

import jax
import pytest
from jax._src import clusters

from jaxviz import cli
from jaxviz.checks import transfers
from jaxviz.cluster import doctor
from jaxviz.hardware.machine import Machine
from jaxviz.workshop.faulty_copies import injected

ONE_TASK_FOUR_GPUS = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_GPUS_ON_NODE": "4",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}
# What the second of four processes got from Open MPI 4.1.4 and 5.0.11, on a job's first node.
RANK = {
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "4",
}
BATCH = {
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    "SLURM_GPUS_ON_NODE": "4",
    "SLURM_JOB_ID": "141",
    "SLURM_LOCALID": "0",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
}
OPEN_MPI_4 = RANK | {"OMPI_MCA_orte_hnp_uri": "1819803648.0;tcp://127.0.0.1,127.0.0.1:58113"}
OPEN_MPI_5 = RANK | {"OMPI_VERSION": "5.0.11"}


@pytest.fixture
def with_gpus(monkeypatch):
    """Four stand-ins, as if JAX had found GPUs."""
    gpus = [Mock(platform="gpu", id=n, process_index=0, device_kind="H100") for n in range(4)]
    monkeypatch.setattr(doctor.machine, "setup", lambda: Machine(tuple(gpus), ()))


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "_DEVICE_FILES", tmp_path)

    def run(*options, **environment):
        monkeypatch.setattr(doctor.os, "environ", environment)
        with pytest.raises(SystemExit) as stopped:
            cli.main(["doctor", *options])
        return stopped.value.code, capsys.readouterr().out

    return run


def test_a_healthy_machine(run):
    status, text = run()
    assert status == 0
    assert "Simulated: 8 CPU devices" in text
    assert "Not in a Slurm job" in text
    assert "56 of 56 ordered pairs intact" in text


def test_a_launch_fault_fails_the_job_unless_skipped(run, with_gpus):
    status, text = run("--json", "--skip=transfers", **ONE_TASK_FOUR_GPUS)
    document = json.loads(text)
    assert (status, document["ok"]) == (1, False)
    assert [finding["code"] for finding in document["findings"]] == ["idle-gpus"]
    assert run("--skip=transfers", "--skip=launch", **ONE_TASK_FOUR_GPUS)[0] == 0


def test_an_injected_copy_fault_fails_the_job(run, monkeypatch):
    pair = jax.devices()[:2]
    probe = lambda **_: transfers.check_transfers(pair, injected("zeros", *pair))  # noqa: E731
    monkeypatch.setattr(doctor, "check_transfers", probe)
    status, text = run("--json")
    assert status == 1
    assert [t["fault"] for t in json.loads(text)["transfers"]] == ["zeros", None]


def test_a_malformed_variable_is_named(run):
    status, _ = run(**ONE_TASK_FOUR_GPUS, JAX_LOCAL_DEVICE_IDS="all")
    assert "JAX_LOCAL_DEVICE_IDS must be" in status


def verdict(run, **environment):
    status, text = run("--json", "--skip=transfers", **environment)
    return status, [finding["code"] for finding in json.loads(text)["findings"]]


def test_gpus_that_jax_does_not_use_are_an_error(run, tmp_path):
    assert verdict(run, CUDA_VISIBLE_DEVICES="0,1") == (1, ["cpu-fallback"])
    status, text = run("--skip=launch", "--skip=transfers", **BATCH, JAX_PLATFORMS="cpu")
    assert status == 1
    assert "given 4 GPUs" in text
    assert "Unset JAX_PLATFORMS" in text
    (tmp_path / "nvidia0").touch()
    assert verdict(run) == (1, ["cpu-fallback"])
    assert verdict(run, CUDA_VISIBLE_DEVICES="") == (0, [])
    assert verdict(run, JAX_PLATFORMS="cpu") == (0, [])


@pytest.mark.parametrize("job", [BATCH, {}], ids=["in a job", "by itself"])
def test_under_mpirun(run, with_gpus, job):
    assert verdict(run, **job, **OPEN_MPI_4) == (0, [])
    too_few = OPEN_MPI_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    assert verdict(run, **job, **too_few) == (1, ["idle-gpus"])
    too_many = OPEN_MPI_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "5"}
    assert verdict(run, **job, **too_many) == (1, ["missing-gpu"])
    assert verdict(run, **job, MPI_LOCALRANKID="0") == (1, ["mpi-undetected"])


@pytest.mark.parametrize("variables", [OPEN_MPI_4, OPEN_MPI_5], ids=["4", "5"])
def test_open_mpi_is_detected_when_jax_detects_it(run, with_gpus, monkeypatch, variables):
    monkeypatch.setattr(doctor, "find_spec", lambda name: True)
    status, found = verdict(run, **BATCH, **variables)
    detected = clusters.OmpiCluster.is_env_present()  # It reads the same replaced os.environ.
    assert (status, found) == ((0, []) if detected else (1, ["mpi-undetected"]))
    assert not clusters.SlurmCluster.is_env_present()
    if variables is OPEN_MPI_4:  # For Open MPI 5, JAX asks mpi4py.
        assert clusters.OmpiCluster.get_local_process_id() == 1


def test_open_mpi_5_needs_mpi4py(run, with_gpus, monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda name: None)
    assert verdict(run, **BATCH, **OPEN_MPI_5) == (1, ["mpi-undetected"])
