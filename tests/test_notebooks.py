"""Each failure's notebook runs top to bottom, and then a last cell asserts what it found."""

import os
from pathlib import Path

import pytest

from jaxviz.workshop import wrong_results

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"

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
}


def run_notebook(name, assertions, cwd=NOTEBOOKS):
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(assertions))
    client = nbclient.NotebookClient(notebook, timeout=400, resources={"metadata": {"path": cwd}})
    client.execute(env=os.environ | {"JAX_PLATFORMS": "cpu"})
    # interact shows an exception inside its own widget, where it would not fail the cell.
    states = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    shown = [output for w in states.values() for output in w["state"].get("outputs", ())]
    assert shown and not [output for output in shown if output["output_type"] == "error"]


@pytest.mark.lab
@pytest.mark.parametrize("name", FOUND)
def test_a_notebook_finds_its_fault(name):
    run_notebook(name, FOUND[name])


def test_offline_the_old_release_is_skipped_with_a_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    assert wrong_results.run_faulty_release(str(NOTEBOOKS / "02_wrong_values.py")) == []
    assert "Carrying on" in capsys.readouterr().out
