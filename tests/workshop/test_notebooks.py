"""Each notebook runs top to bottom, and then a last cell asserts what it found."""

import os
from pathlib import Path

import pytest

from jaxviz.workshop import wrong_results

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"

FOUND = {
    "01_split_parameters": """
assert [(f.code, f.severity, f.paths) for f in report.findings] == [
    ("mixed-devices", "warning", ("params/bias",))
]
assert jv.check(committed).findings[0].severity == "error"
assert {way for (_, way), ok in verdicts.items() if not ok} == {"as reported"}
assert not verdicts["nnx", "as reported"] and not jv.check(updated).ok
""",
    "02_wrong_results": f"""
assert old or not {bool(os.environ.get("CI"))}, "CI must run the old release"
for run in old:
    factor = "right" if run.mesh[1] == 1 else f"×{{run.mesh[1]}}"
    assert run.name != "concatenate" or run.verdict == factor
assert not old or {{r.name: r.verdict for r in old if r.mesh == (4, 2)}} == {{
    "concatenate": "×2", "linspace": "×2", "uniform": "wrong"
}}
assert {{run.verdict for run in installed}} == {{"right"}}
assert lost.ok == (jax.jit(update)(matrix, column).tolist() == [[0, 99], [2, 99]])
assert in_range.ok and fixed.ok and rounding.ok
assert [f.code for f in missing.findings] == ["result-differs", "replicas-differ"]
assert "4 is the size of mesh axis 'model'" in str(check_sum(("data", "model")))
""",
    "03_corrupt_copies": """
assert real.ok and len(real.transfers) == 56 and detour.ok
assert not with_it.ok and without_it.ok
assert array.tolist() == [1, 2] and "cpu:7" in hidden.findings[0].message
""",
    "05_unfit_specs": """
assert {mistake for mistake, _ in errors} == {f.code for f in report.findings} == set(case.MISTAKES)
assert corrected.ok and repaired.ok and padding.ok and same.ok and losses[-1] < losses[0]
assert jv.inspect(placed)["params/Conv_0/kernel"].shard_shape == (3, 3, 1, 4)
""",
    "06_what_sharding_costs": """
assert [[c.kind for c in run.collectives] for run in (free, gathered, reduced, scattered)] == [
    [], ["all-gather"], ["all-reduce"], ["reduce-scatter"]
]
assert reduced.seconds == 2 * scattered.seconds
assert scattered.collectives[0].source.startswith("Cell In[1]:")
[moved] = cost(P(None, "x"), P(None, None), P("x", None)).collectives
assert moved.kind == "all-to-all"
""",
    "07_design_a_mesh": """
assert [finding.code for finding in too_large.findings] == ["over-memory"]
assert loose.argument_bytes < h100.memory_bytes < loose.temp_bytes and held.fits and held.ok
assert max(loose.collectives, key=lambda c: c.bytes * c.count).kind == "all-reduce"
assert {(512, 1), (1, 512)} == set(meshes.rejected) and len(meshes.candidates) == 8
assert explorer.plan.mesh["model"] == 2 and not meshes.candidates[-1].fits
assert sharded[-1] < sharded[0] and len(jv.inspect(placed).devices) == 8
""",
}


# Of the eight 70B compiles, the first and the last tell the story.
BEFORE = {
    "07_design_a_mesh": """
import jaxviz.widgets.explorer
jaxviz.widgets.explorer.progress_bar = lambda candidates: [candidates[0], candidates[-1]]
"""
}


def run_notebook(name, assertions, cwd=NOTEBOOKS):
    """Every output of the notebook."""
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells[1].source += BEFORE.get(name, "")
    notebook.cells.append(nbformat.v4.new_code_cell(assertions))
    client = nbclient.NotebookClient(notebook, timeout=600)
    # With its stand-in for Output widgets, nbclient sometimes stalls. Without it, what a
    # widget shows lands in the cell, and that includes any exception that interact caught.
    client.comm_open_handlers.clear()
    client.execute(cwd=str(cwd), env=os.environ | {"JAX_PLATFORMS": "cpu"})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [x for x in outputs if x.output_type == "error" or x.get("name") == "stderr"]
    assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)
    return outputs


@pytest.mark.lab
@pytest.mark.parametrize("name", FOUND)
def test_a_notebook_finds_its_fault(name):
    run_notebook(name, FOUND[name])


SLURM_FOUND = """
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


@pytest.mark.lab
def test_the_slurm_notebook_turns_two_devices_into_four(tmp_path):
    outputs = run_notebook("04_slurm_launch", SLURM_FOUND, cwd=tmp_path)
    assert "The fault reproduces.\n" in [output.get("text") for output in outputs]
    assert not list(tmp_path.iterdir())


def test_offline_the_old_release_is_skipped_with_a_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    assert wrong_results.run_faulty_release(str(NOTEBOOKS / "02_wrong_values.py")) == []
    assert "Carrying on" in capsys.readouterr().out
