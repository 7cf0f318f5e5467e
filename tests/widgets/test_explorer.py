"""The explorer's behaviour, through its widgets but without a browser."""

import gc
import json
from types import SimpleNamespace

import ipywidgets as w
import numpy as np
import pytest
from flax import linen as nn
from ipywidgets.widgets.widget import _instances
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.widgets import lifetime, map_view
from tests.helpers import put, struct

MESH = {"data": 4, "model": 2}


class Driver:
    def __init__(self, tree=None, plan=None):
        self.explorer = jv.explore(tree, plan)

    def all(self, name):
        def walk(widget):
            if getattr(widget.layout, "display", None) != "none":
                yield widget
                for child in getattr(widget, "children", ()):
                    yield from walk(child)

        return [x for x in walk(self.explorer._box) if f"jv-{name}" in x._dom_classes]

    def __call__(self, name, value=None, index=0):
        widget = self.all(name)[index]
        if isinstance(widget, w.Button):
            widget.click()
        else:
            widget.value = value
        return self.explorer.plan

    @property
    def messages(self):
        return "".join(message.value for message in self.all("message"))

    @property
    def title(self):
        return json.loads(self.all("plot")[0].drawing)["layout"]["title"]["text"]


def state():
    params = {"layers": [{"up": np.ones((8, 16)), "down": np.ones((16, 8))} for _ in range(4)]}
    return {"params": params, "opt_state": {"mu": {"layers": list(map(dict, params["layers"]))}}}


@pytest.fixture
def ui():
    return Driver(state(), jv.Plan(MESH, {"up": P("data", "model"), "down": P("model")}))


def test_a_placed_tree_opens_as_it_is():
    tree = {"w": put((8, 2), "data"), "stray": np.ones(2)}
    explorer = jv.explore(tree)
    assert explorer.placement == jv.inspect(tree)
    assert explorer.plan == jv.Plan.from_tree(tree)
    explorer.plan = jv.Plan("2")
    assert explorer.placement == jv.Plan("2").preview(tree)
    assert explorer.result is None


def test_mesh_edits(ui):
    assert ui("mesh", "2 x 4").mesh == {"data": 2, "model": 4}
    assert ui("devices", "1,024").mesh == {"data": 256, "model": 4}
    assert len(ui.all("shapes")[0].options) == 11
    assert ui("shapes", (512, 2)).mesh == {"data": 512, "model": 2}
    assert ui("axis-size", "4").mesh == MESH
    assert ui("axis-type", "Explicit", 1).axis_types == {"data": "Auto", "model": "Explicit"}
    renamed = ui("axis-name", " 'tp' ", 1)
    assert renamed.rules["up"] == P("data", "tp")
    assert renamed.axis_types["tp"] == "Explicit"
    assert len(ui("add-axis").mesh) == 3
    assert ui("remove-axis").rules["up"] == P(None, "tp")
    assert not ui.messages
    assert "2 planned devices" in ui.title


def test_renaming_an_axis_keeps_annotations_working():
    ui = Driver({"w": nn.Partitioned(struct(8), ("data",))}, jv.Plan(MESH))
    ui("axis-name", "x")
    ui("axis-name", "y")
    assert ui.explorer.placement["w"].spec == P("y")


def test_rule_edits(ui):
    assert list(ui("rule-down").rules) == ["down", "up"]
    assert ui("rule-spec", "none, data").rules["down"] == P(None, "data")
    assert list(ui("rule-pattern", "0/down").rules) == ["0/down", "up"]
    ui("new-pattern", "*")
    assert list(ui("add-rule").rules) == ["*", "0/down", "up"]
    assert "unused-rule" in ui.all("findings")[0].value
    assert list(ui("rule-remove").rules) == ["0/down", "up"]


def test_rules_past_the_first_page_can_be_edited(ui):
    ui.explorer.plan = jv.Plan(MESH, {f"r{n}": P() for n in range(30)})
    ui("rule-page", 24)
    assert "r25" not in ui("rule-remove", index=1).rules
    assert len(ui.all("rule")) == 5


def test_a_row_edit_covers_the_optimizer_state_unless_narrowed(ui):
    ui("leaf", "params/layers/0/up")
    assert ui("dimension", ("model",)).rules == {
        "layers/*/up": P("model", None),
        "down": P("model"),
    }
    assert ui.explorer.placement["opt_state/mu/layers/3/up"].spec == P("model")
    ui("scope", "params/layers/*/up")
    ui("spec", "P()")
    assert ui.explorer.placement["opt_state/mu/layers/3/up"].spec == P("model")
    assert ui.explorer.placement["params/layers/3/up"].spec == P()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("mesh", "4xx", "as a mesh"),
        ("devices", "999999999", "limit"),
        ("axis-name", "model", "already has an axis"),
        ("axis-name", "", "cannot name"),
        ("spec", "P('data'", "brackets"),
        ("rule-pattern", "down", "already a rule"),
    ],
)
def test_rejected_text_and_its_reason_stay_until_corrected(ui, name, text, cause):
    plan, field = ui.explorer.plan, ui.all(name)[0]
    original = field.value
    assert ui(name, text) == plan
    ui("unfold", True)
    assert field.value == text
    assert cause in ui.messages
    assert ui(name, original).mesh == plan.mesh
    assert not ui.messages


def test_a_new_mesh_outdates_rejected_mesh_text(ui):
    ui("axis-name", "model")
    ui("mesh", "2x4")
    assert not ui.messages
    assert ui.all("axis-name")[0].value == "data"


def test_a_plan_with_errors_is_drawn_and_repaired(ui):
    ui("mesh", "3x2")
    assert "indivisible" in ui.all("findings")[0].value
    assert "cannot be placed" in ui.title
    assert ui("repair").check(state()).ok
    assert "Changed" in ui.all("findings")[0].value
    assert not ui.all("repair")


def test_undo_and_redo(ui):
    first, second = ui.explorer.plan, ui("preset", "fsdp")
    assert (ui("undo"), ui("redo"), ui("undo")) == (first, second, first)
    ui("mesh", "8x1")
    assert ui.all("redo")[0].disabled


def test_place_draws_what_jax_reports(ui):
    ui("place")
    assert ui.explorer.result["params"]["layers"][0]["up"].sharding.spec == P("data", "model")
    assert "8 simulated CPU devices" in ui.title
    assert "preview" not in ui.title
    ui("mesh", "2x4")
    assert "preview" in ui.title
    assert not ui.messages
    ui("view", "Moves")
    assert "Moved: 16 of 16" in ui.title


@pytest.mark.parametrize(
    ("tree", "mesh", "cause"),
    [({"w": struct(8)}, "8", "abstract"), ((8,), "64", "64 devices"), ((2**42,), "8", "not fit")],
)
def test_place_explains_itself(tree, mesh, cause):
    ui = Driver(tree, jv.Plan(mesh))
    ui("place")
    assert cause in ui.messages
    assert ui.explorer.result is None


def test_an_unexpected_exception_is_shown(ui, monkeypatch):
    monkeypatch.setattr(map_view, "draw_device_map", lambda *_, **__: 1 / 0)
    ui("mesh", "2x4")
    assert "ZeroDivisionError" in ui.messages


def test_save_asks_before_replacing_and_load_can_be_undone(ui, tmp_path):
    path, plan = tmp_path / "my plan.json", ui.explorer.plan
    jv.Plan("2").save(path)
    ui.all("path")[0].value = f' "{path}" '
    ui("save")
    assert "again" in ui.messages
    assert ui("load") == jv.Plan("2")
    assert ui("undo") == plan
    ui("save")
    assert jv.load(path) == plan
    path.write_text("{")
    assert ui("load") == plan
    assert "not valid JSON" in ui.messages


def test_the_playground():
    ui = Driver((8, 16))
    assert not ui.all("map")
    assert not ui.all("preset")
    ui("spec", "data, model")
    ui("shape", "4 x 4 x 2")
    assert len(ui.all("dimension")) == 3
    for picture in ("Devices", "Mesh"):
        ui("picture", picture)
    assert ui.explorer.place().addressable_shards[0].data.shape == (1, 2, 2)
    assert not ui.messages


def test_examples_keep_the_mesh_and_the_preset():
    ui = Driver()
    ui("preset", "fsdp")
    ui("mesh", "16x4")
    assert ui.all("preset")[0].value == "fsdp"
    plan = ui("example", "gpt-2")
    assert plan.mesh == {"data": 16, "model": 4}
    assert plan.rules
    assert ui.explorer.placement["model/tokens/embedding"].shard_shape == (50257, 48)


def test_widgets_go_when_the_explorer_does():
    gc.collect()
    before = set(_instances)
    ui = Driver(state())
    ui("add-axis")
    ui("preset", "fsdp")
    del ui
    gc.collect()
    assert set(_instances) == before


def test_a_closed_explorer_keeps_its_work_and_can_be_shown_again(ui):
    ui.explorer.close()
    ui.explorer.plan = jv.Plan("2")
    assert "application/vnd.jupyter.widget-view+json" in ui.explorer._repr_mimebundle_()
    assert ui.all("mesh")[0].value == "data=2"


def test_accepted_text_stays_as_typed_until_its_meaning_changes(ui):
    ui("mesh", "2x4")
    ui("spec", "None,model")
    assert [ui.all(name)[0].value for name in ("mesh", "spec")] == ["2x4", "None,model"]
    ui("devices", "16")
    assert ui.all("mesh")[0].value == "data=4, model=4"


def test_an_explorer_shown_in_two_cells_closes_with_the_second(ui, monkeypatch):
    def run_cell(cell):
        lifetime._on_run(SimpleNamespace(cell_id=cell))
        events = SimpleNamespace(callbacks={"pre_run_cell": [lifetime._on_run]})
        shell = SimpleNamespace(parent_header={"metadata": {"cellId": cell}}, events=events)
        monkeypatch.setattr(lifetime, "get_ipython", lambda: shell)

    for cell in "ab":
        run_cell(cell)
        ui.explorer._repr_mimebundle_()
    run_cell("b")
    assert ui.explorer._box.comm is not None
    run_cell("a")
    assert ui.explorer._box.comm is None
