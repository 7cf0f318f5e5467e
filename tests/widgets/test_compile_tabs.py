"""The Step and Compare tabs, through their widgets but without a browser."""

import json
import threading
from dataclasses import replace

import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.widgets.step_tabs import CompareTab
from tests.helpers import output_of, python, struct
from tests.widgets.driver import Driver

pytestmark = pytest.mark.once

PLAN = jv.Plan("data=4, model=2", {"w": P(None, "model"), "batch": P("data")})
ARGUMENTS = (struct(512, 512), struct(64, 512))


def step(w, batch):
    return w - batch.T @ (batch @ w)


class Compiling(Driver):
    def __init__(self, tree=ARGUMENTS, plan=PLAN, tab="Step", **options):
        super().__init__(tree, plan, compiler="cpu", **options)
        self("tabs", tab)

    def finish(self):
        for panel in self.explorer._controller.panels:
            if worker := getattr(panel, "worker", None):
                worker.join(120)

    @property
    def outdated(self):
        return "Outdated" in self.text("progress")

    def click(self, label):
        assert label in self.drawing["rows"]
        self.all("plot")[0]._receive(None, {"clicked": label}, [])


@pytest.mark.slow
def test_hardware_draws_memory_and_says_what_is_not_counted():
    ui = Compiling(jv.example("llama-3-70b"), jv.Plan("data=64, model=8"))
    ui("hardware", "h100")
    assert "no activations" in ui.text("memory")
    assert "are not counted" in ui.title
    assert "over-memory" in ui.findings
    assert not ui.all("repair")
    assert "take 64 hosts. Crossing hosts: 'data'." in ui.text("progress")
    ui("preset", "fsdp")
    assert "over-memory" not in ui.findings
    ui("dry-run")
    assert "needs your step" in ui.complaint


def test_a_slice_sets_the_number_of_devices():
    ui = Compiling(plan=None, hardware="v5p-128")
    assert ui.explorer.plan.device_mesh.size == 64
    assert ui.all("hardware")[0].label == "TPU v5p 4 × 4 × 4"


@pytest.mark.slow
def test_the_explorer_alone_simulates_devices_to_plan_for():
    code = "import jaxviz as jv; print(jv.explore().plan.device_mesh.size)"
    assert output_of(python(code)).split() == ["8"]


@pytest.mark.slow
def test_if_nothing_fits_the_plan_for_more_devices_can_be_taken():
    small = replace(jv.Hardware.preset("h100"), memory_bytes=2**20)
    ui = Compiling(plan=jv.Plan("1"), step=step, hardware=small)
    ui("find")
    ui.finish()
    ui("take", ui.all("take")[0].options[-1][1])
    assert ui.explorer.plan.device_mesh.size > 1
    assert "with the step" in ui.text("memory")
    assert "over-memory" not in ui.findings


def test_ones_own_hardware_stays_on_offer():
    mine = jv.Hardware("mine", 1e9)
    ui = Compiling(hardware=mine)
    ui("hardware", "attached")
    assert "simulated" in ui.explorer.hardware.name
    ui.explorer.hardware = "TPU v5e"
    assert ui.all("hardware")[0].label == "TPU v5e"
    ui.all("hardware")[0].label = "mine"
    assert ui.explorer.hardware is mine


@pytest.mark.slow
def test_a_dry_run_is_outdated_by_an_edit_and_restored_by_undo():
    ui = Compiling(step=step, hardware="h100")
    ui("dry-run")
    ui.finish()
    assert "with the step" in ui.text("memory")
    assert not ui.outdated
    ui("mesh", "2x4")
    assert ui.outdated
    assert "no activations" in ui.text("memory")
    ui("undo")
    assert not ui.outdated
    assert not ui.all("outdated")
    ui("hardware", "a100")
    assert ui.outdated
    assert ui.explorer.dry_run().hardware.name == "A100"
    assert not ui.outdated


@pytest.mark.slow
def test_a_click_adopts_a_shape_with_its_dry_run_and_keeps_later_edits():
    ui = Compiling(step=step, hardware="h100", tab="Compare")
    ui("compare")
    ui.finish()
    ui.click("model 8")
    assert ui.explorer.plan == PLAN.replace(mesh="data=1, model=8")
    assert "with the step" in ui.text("memory")
    assert not ui.outdated
    ui.explorer.plan = edited = ui.explorer.plan.replace(rules={"w": P("model")})
    assert ui.outdated
    ui("take", "data 2 × model 4")
    assert ui.explorer.plan == edited.replace(mesh="2x4")


@pytest.mark.slow
def test_a_found_plan_is_taken_with_its_options_and_outdated_by_another_batch():
    ui = Compiling(jv.training_step("transformer", batch=8, length=64), jv.Plan("2"), tab="Map")
    ui("find")
    assert "for H100s" in ui.text("message")
    ui.finish()
    found = ui.explorer._forecast.last_sweep[1]
    ui("tabs", "Code")
    assert f"take {found.best.label} in Compare" in ui.all("export")[0].children[0].value
    ui("tabs", "Compare")
    ui("options")
    for candidate in found.candidates:
        ui.click(candidate.label)
        assert ui.all("accumulation")[0].value == str(candidate.options["accumulation"])
        assert ui.explorer.plan == candidate.plan
        assert ui.all("remat")[0].value == candidate.options["remat"]
        assert "An estimated" in ui.text("message")
        assert not ui.outdated
    ui("tabs", "Code")
    assert ui.all("code")[0].code == candidate.to_code()
    ui("tabs", "Compare")
    plan = ui("batch", "16")
    assert ui.outdated
    ui.click(found.best.label)
    assert "another run" in ui.complaint
    assert ui.explorer.plan == plan


@pytest.mark.slow
def test_a_line_of_the_source_shows_the_shards_of_its_values():
    ui = Compiling(step=step, hardware="h100")
    run = ui.explorer.dry_run()
    assert "Memory through the step" in ui.title
    assert "return w - batch.T @ (batch @ w)" in ui.text("source-box")
    height = ui.drawing["layout"]["height"]
    ui.gesture(row=0)
    for number, value in enumerate(run.listing()[0].values):
        ui("values", number)
        assert f"{value.info.type_text}  {value.info.place_text}" in ui.title
        assert ui.drawing["layout"]["height"] == height
    ui.gesture(row=None)
    assert "Memory through the step" in ui.title
    for view, words in {"Peak": "peak", "Traffic": "all-reduce", "Summary": "temporaries"}.items():
        ui("step-view", view)
        assert words in ui.title


@pytest.mark.slow
def test_a_built_in_model_opens_sharded_and_its_step_shows_its_parts():
    ui = Compiling(jv.training_step("transformer", batch=8, length=64), None)
    assert ui.explorer.dry_run().ok
    assert ui.all("step-view")[0].label == "Parts"
    shown = ui.text("source-box") + ui.text("progress")
    assert "attention" in shown
    assert ".py" not in shown
    ui.gesture(row=1)
    assert "in attention" in ui.title


def primary(ui):
    names = ("repair", "place", "find", "open-compare", "compare")
    return [name for name in names for x in ui.all(name) if x.button_style == "primary"]


def test_with_no_arguments_it_opens_sharded_and_the_primary_button_can_work():
    ui = Driver()
    assert all(x.shard_bytes * 8 == x.nbytes for x in ui.explorer.placement if len(x.shape) > 1)
    assert ui.verdict == "No findings"
    assert ui.all("undo")[0].disabled
    assert primary(ui) == ["place"]
    ui("count", "16")
    assert primary(ui) == ["find"]
    assert "Place" not in ui.text("message")
    ui("undo")
    ui("spec", "modle")
    assert primary(ui) == ["repair"]
    ui("undo")
    ui("example", "gpt-2")
    assert primary(ui) == ["find"]


def test_an_abstract_tree_with_no_step_leads_to_comparing_meshes():
    ui = Driver({"w": struct(512, 512), "batch": struct(64, 512)}, PLAN)
    assert primary(ui) == ["open-compare"]
    ui("open-compare")
    assert "Arrays on each device" in ui.title
    assert primary(ui) == ["compare"]


@pytest.mark.slow
def test_a_model_is_described_without_code(tmp_path):
    ui = Compiling(None, None)
    ui("batch", "1,024")
    ui("length", "128")
    ui("count", "16")
    assert ui.explorer.placement["batch"].shard_shape == (128, 128)
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ui("other", f' "{tmp_path}" ')
    ui("options")
    ui("remat", "none")
    ui("accumulation", "2")
    ui("moment_dtype", "bfloat16")
    options = ui.explorer.dry_run().workload.options
    assert (options["batch"], options["length"], options["remat"]) == (1024, 128, "none")
    assert (options["accumulation"], options["moment_dtype"]) == (2, "bfloat16")
    ui("length", "8k")
    assert "devices" not in ui.complaint
    assert ui.explorer.placement["state/params/tokens/embedding"].shape == (256, 64)
    ui("batch", "512")
    assert ui.outdated
    ui("other", str(tmp_path / "absent.json"))
    assert "absent.json" in ui.complaint


@pytest.mark.slow
def test_a_step_that_is_built_from_its_mesh_follows_the_mesh():
    def build(mesh):
        batch = struct(4 * mesh.size, 8, sharding=NamedSharding(mesh, P("data")))
        return jv.Step(lambda batch: batch.sum(), batch)

    ui = Compiling(jv.Step.per_mesh(build), jv.Plan("data=8"))
    ui("mesh", "64")
    assert ui.explorer.placement["batch"].shape == (256, 8)
    assert ui.explorer.dry_run().argument_bytes == 128
    ui("undo")
    assert ui.explorer.placement["batch"].shape == (32, 8)


@pytest.fixture
def held():
    """An explorer whose step, once it is opened, waits in its trace until it is released."""
    entered, released = threading.Event(), threading.Event()
    released.set()

    def slow(w, batch):
        entered.set()
        while not released.wait(0.05):
            pass
        return step(w, batch)

    ui = Compiling(step=slow, hardware="h100")
    entered.clear()
    released.clear()
    yield ui, entered, released
    released.set()
    ui.finish()


@pytest.mark.slow
def test_the_plan_can_be_edited_while_it_compiles(held):
    ui, entered, released = held
    ui("dry-run")
    assert entered.wait(120)
    assert "Compiling" in ui.text("progress")
    assert ui("mesh", "8x1").mesh["data"] == 8
    assert ui.all("dry-run")[0].disabled
    released.set()
    ui.finish()
    assert ui.outdated
    assert not ui.all("dry-run")[0].disabled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tab", "start"), [("Step", "dry-run"), ("Compare", "compare"), ("Map", "find")]
)
def test_stop_ends_the_work_in_hand(held, tab, start):
    ui, entered, _ = held
    ui("tabs", tab)
    ui(start)
    assert entered.wait(120)
    ui("stop")
    ui.finish()
    assert not ui.all("stop")
    assert not ui.complaint
    assert "no activations" in ui.text("memory")


@pytest.mark.slow
def test_a_new_search_keeps_the_last_results_until_it_has_its_own(monkeypatch):
    ui = Compiling(plan=jv.Plan("2"), step=step, hardware="h100")
    ui("find")
    ui.finish()
    first, on_show = ui.drawing, []
    assert len(first["rows"]) > 1

    def search_until(line):
        def report(progress):
            if progress.startswith(line):
                on_show.append(ui.drawing["rows"])
                ui("stop")

        monkeypatch.setattr(CompareTab, "report", lambda _, progress: report(progress))
        ui("find")
        ui.finish()

    search_until("Compiling 2")
    assert ui.drawing == first
    ui("hardware", "a100")
    search_until("Compiling 1")
    assert on_show[-1] == ui.drawing["rows"] == first["rows"]
    assert ui.outdated
    search_until("Compiling 2")
    assert len(ui.drawing["rows"]) == 1
    assert not ui.all("outdated")


@pytest.mark.slow
def test_a_step_that_fails_shows_its_error():
    ui = Compiling(step=lambda w, batch: w @ batch)
    ui("dry-run")
    ui.finish()
    assert "raised TypeError: dot_general" in ui.complaint
    assert not ui.all("dry-run")[0].disabled
