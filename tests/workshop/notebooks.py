"""Running a notebook top to bottom, with a last cell that asserts what it found."""

import os
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
# A last cell calls this when a fault does not show, after asserting all that it still can.
SKIP = 'def skip(reason): print("SKIP", reason)\n'

FOUND = {
    "01_split_parameters": """
assert all(ok for (_, way), ok in verdicts.items() if way != "as reported")
if len({leaf.device for leaf in jax.tree.leaves(variables)}) == 1:
    assert report.ok
    skip(f"On JAX {jax.__version__} the bias lands beside the kernel.")
else:
    assert [(f.code, f.severity, f.paths) for f in report.findings] == [
        ("mixed-devices", "warning", ("params/bias",))
    ]
    assert jv.check(committed).findings[0].severity == "error"
    assert not verdicts["linen", "as reported"]
    assert not verdicts["nnx", "as reported"]
    assert not jv.check(updated).ok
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
if not old:
    skip("JAX 0.4.34 could not be run. With a network, run: jaxviz prepare")
if lost.ok:
    skip(f"JAX {{jax.__version__}} does not lose the update on {{devices[0].platform}} devices.")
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


def run_notebook(name, assertions, cwd=NOTEBOOKS, platforms="cpu"):
    """Every output of the notebook. With `platforms=""` it uses the attached accelerators."""
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells[1].source += BEFORE.get(name, "")
    notebook.cells.append(nbformat.v4.new_code_cell(SKIP + assertions))
    client = nbclient.NotebookClient(notebook, timeout=600)
    # With its stand-in for Output widgets, nbclient sometimes stalls. Without it, what a
    # widget shows lands in the cell, and that includes any exception that interact caught.
    client.comm_open_handlers.clear()
    client.execute(cwd=str(cwd), env=os.environ | {"JAX_PLATFORMS": platforms})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [x for x in outputs if x.output_type == "error" or x.get("name") == "stderr"]
    assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)
    lines = "".join(output.get("text", "") for output in outputs).splitlines()
    if reasons := [line.removeprefix("SKIP ") for line in lines if line.startswith("SKIP ")]:
        pytest.skip(" ".join(dict.fromkeys(reasons)))
    return outputs
