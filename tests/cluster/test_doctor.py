import json

import jax
import pytest

from jaxviz import cli
from jaxviz.checks import transfers
from jaxviz.cluster import doctor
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


@pytest.fixture
def run(capsys, monkeypatch):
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


def test_a_launch_fault_fails_the_job_unless_skipped(run):
    status, text = run("--json", "--skip=transfers", **ONE_TASK_FOUR_GPUS)
    document = json.loads(text)
    assert (status, document["ok"]) == (1, False)
    assert [finding["code"] for finding in document["findings"]] == ["idle-gpus"]
    assert all(device["simulated"] for device in document["devices"])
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
