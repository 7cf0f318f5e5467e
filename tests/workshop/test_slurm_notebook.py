"""Notebook 04, whose jobs are real local processes."""

import pytest

from tests.workshop.notebooks import run_notebook

SLURM_FOUND = """
import psutil

assert reproduced and (bare.devices, bare.allocated) == (reported.used, reported.allocated)
assert [finding.code for finding in reported.findings] == ["idle-gpus"]
assert (bare.devices, four_tasks.devices, fixed.devices) == (2, 4, 4)
assert (bare.ids, fixed.ids) == (((0,), (0,)), ((0, 1), (0, 1)))
assert one_each.ok and with_ids.ok and one_each.used == with_ids.used == 4
assert [device.process for device in snapshot["batch"].devices] == [0, 0, 1, 1]
assert list(map(str, snapshot.devices)) == ["cpu:0", "cpu:1", "cpu:2048", "cpu:2049"]
assert not psutil.Process().children()

controls = {control.description: control for control in launch.widget.kwargs_widgets}
for name, value, codes in [
    ("nodes", 3, ["idle-gpus"]),
    ("tasks", 6, ["missing-gpu"]),
    ("tasks", 4, []),
    ("bind", True, ["missing-gpu"]),
    ("pass_ids", True, ["bound-gpus"]),
]:
    controls[name].value = value
    assert [finding.code for finding in launch.widget.result.findings] == codes, name
assert launch.widget.result.used == 12
"""


@pytest.mark.lab
def test_the_slurm_notebook_turns_two_devices_into_four(tmp_path):
    outputs = run_notebook("04_slurm_launch", SLURM_FOUND, cwd=tmp_path)
    assert "The fault reproduces.\n" in [output.get("text") for output in outputs]
    assert not list(tmp_path.iterdir())
