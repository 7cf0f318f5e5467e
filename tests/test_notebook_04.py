from pathlib import Path

import pytest

pytestmark = pytest.mark.lab

NOTEBOOK = Path(__file__).parent.parent / "notebooks" / "04_slurm_launch.ipynb"
FOUND = """
import psutil

assert reproduced and (bare.devices, bare.allocated) == (reported.used, reported.allocated)
assert [finding.code for finding in reported.findings] == ["idle-gpus"]
assert (bare.devices, four_tasks.devices, fixed.devices) == (2, 4, 4)
assert (bare.ids, fixed.ids) == (((0,), (0,)), ((0, 1), (0, 1)))
assert one_each.ok and with_ids.ok and one_each.used == with_ids.used == 4
assert [device.process for device in snapshot["batch"].devices] == [0, 0, 1, 1]
assert not psutil.Process().children()

controls = {control.description: control for control in launch.widget.kwargs_widgets}
for name, value, codes in [
    ("nodes", 3, ["idle-gpus"]),
    ("tasks", 4, []),
    ("bind", True, ["missing-gpu"]),
    ("pass_ids", True, []),
]:
    controls[name].value = value
    assert [finding.code for finding in launch.widget.result.findings] == codes, name
assert launch.widget.result.used == 12
"""


def test_two_devices_become_four(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(FOUND))
    client = nbclient.NotebookClient(notebook, timeout=150)
    # nbclient's stand-in for Output widgets writes to the socket on which it awaits the cell's
    # reply, and can stall. Without it, what the widget shows lands in the cell.
    client.comm_open_handlers.clear()
    client.execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "The fault reproduces.\n" in [output.get("text") for output in outputs]
    assert not [output for output in outputs if output.get("name") == "stderr"]
    figures = [o for o in outputs if "application/vnd.plotly.v1+json" in o.get("data", {})]
    assert len(figures) >= 5
    assert not list(tmp_path.iterdir())
