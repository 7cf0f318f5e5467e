"""Maps, tree checks, plans and the explorer work when steps and JAX's internals are broken."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import output_of, python

ROOT = Path(__file__).parents[1]
SAVED_RUN = ROOT / "tests" / "fixtures" / "jaxviz-run-v1.json"

WITHOUT_STEPS = """
import builtins, os, sys

root, folder, saved_run, failure = sys.argv[1:]
sys.path.insert(0, root)
os.chdir(folder)

class Broken:
    def find_spec(self, name, *_):
        if name in ("jaxviz.steps", "jaxviz._jax_internals"):
            raise getattr(builtins, failure)("a name has moved")

sys.meta_path.insert(0, Broken())

import numpy as np, pytest
from jax.sharding import PartitionSpec as P
import jaxviz as jv
from jaxviz.cli import main

machine = jv.setup(cpu_devices=8)
plan = jv.Plan("data=4, model=2", {"w": P("data")})
tree = plan.place({"w": np.ones((8, 8), "float32")})
placement, report = jv.inspect(tree), jv.check(tree)
assert placement["w"].shard_shape == (2, 8) and report.ok
assert not jv.check_specs({"w": np.ones(6)}, P("x"), {"x": 4}).ok
assert jv.check_replicas(tree).ok
for figure in (jv.device_map(tree), jv.layout(tree), jv.mesh_map(plan), jv.diff(tree, tree)):
    assert figure.data
for record in (plan, report, machine, jv.Hardware.preset("h100")):
    assert "jv-" in record._repr_mimebundle_()["text/html"]
for record, name in [(plan, "plan.json"), (placement, "tree.json")]:
    record.save(name)
    assert jv.load(name) == record
    main(["show", name])
    main(["show", name, "--html", "page.html"])

from tests.widgets.driver import Driver

ui = Driver(tree)
ui("spec", "None, model")
ui("place")
assert ui.explorer.result["w"].sharding.shard_shape((8, 8)) == (8, 4)
for tab in ui.all("tabs")[0].options:
    ui("tabs", tab)
    assert not ui.complaint, tab
    assert ("a name has moved" in ui.text("unavailable")) == (tab in ("Step", "Compare")), tab
assert len(jv.explore().placement) > 1

for use in (
    lambda: jv.dry_run,
    lambda: jv.check_function(sum, tree),
    lambda: jv.load(saved_run),
    lambda: jv.explore((tree,), step=sum),
    ui.explorer.sweep,
):
    with pytest.raises(ImportError, match="cannot work.*a name has moved"):
        use()
"""


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["ImportError", "AttributeError"])
def test_the_core_works_and_the_rest_says_why_not(failure, tmp_path):
    pytest.importorskip("flax")
    printed = output_of(python(WITHOUT_STEPS, ROOT, tmp_path, SAVED_RUN, failure))
    assert "ok: no findings" in printed
    assert "Wrote page.html." in printed


@pytest.mark.slow
def test_an_unpickled_run_finds_its_text_card_and_figures(tmp_path):
    run = jv.dry_run(lambda x: x.sum(), np.ones(64, "float32"), plan=jv.Plan("8", {"x": P("data")}))
    (tmp_path / "run").write_bytes(pickle.dumps(run))
    code = """
import pickle, sys, jaxviz
assert not [name for name in sys.modules if name.startswith("jaxviz.steps")]
with open(sys.argv[1], "rb") as file:
    run = pickle.load(file)
assert "Dry run" in run._repr_mimebundle_()["text/html"] and run.figure("traffic").data
print(run)
"""
    assert str(run) in output_of(python(code, tmp_path / "run"))


def test_every_public_name_is_listed_and_found():
    assert set(jv.__all__) <= set(dir(jv))
    for name in jv.__all__:
        assert getattr(jv, name).__name__ == name
    assert not hasattr(jv, "dry_rnu")
