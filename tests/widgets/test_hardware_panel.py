"""The explorer's hardware panel, through its widgets but without a browser."""

import json
import threading

import pytest
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.widgets.hardware_panel import HardwarePanel
from tests.helpers import struct
from tests.widgets.test_explorer import Driver

PLAN = jv.Plan("data=4, model=2", {"w": P(None, "model"), "batch": P("data")})
ARGUMENTS = (struct(512, 512), struct(64, 512))


def step(w, batch):
    return w - batch.T @ (batch @ w)


class Panel(Driver):
    def __init__(self, tree=ARGUMENTS, plan=PLAN, **options):
        self.explorer = jv.explore(tree, plan, compiler="cpu", **options)
        [self.panel] = [p for p in self.explorer._controller.panels if isinstance(p, HardwarePanel)]

    def finish(self):
        if worker := self.panel.worker:
            worker.join(120)

    @property
    def drawing(self):
        return json.loads(self.panel.plot.drawing)

    @property
    def outdated(self):
        return "Outdated" in self.panel.outdated.value

    def click(self, shape):
        self.panel.plot._receive(None, {"clicked": shape}, [])


def test_hardware_draws_memory_and_says_what_is_not_counted():
    ui = Panel(jv.example("llama-3-70b"), jv.Plan("data=64, model=8"))
    assert not ui.all("result")
    ui("hardware", "h100")
    assert "are not counted" in ui.title
    assert "optimizer state" in ui.title
    assert "over-memory" in ui.all("findings")[0].value
    assert not ui.all("repair")
    assert "take 64 hosts. Crossing hosts: &#x27;data&#x27;." in ui.all("status")[0].value
    ui("preset", "fsdp")
    assert "over-memory" not in ui.all("findings")[0].value
    ui("dry-run")
    assert "step=step" in ui.messages
    ui("compare")
    assert ui.drawing["rows"][:2] == ["256 × 2", "128 × 4"]
    assert "are not counted" in ui.title


def test_ones_own_hardware_stays_on_offer():
    mine = jv.Hardware("mine", 1e9)
    ui = Panel(hardware=mine)
    ui("hardware", "attached")
    assert "simulated" in ui.explorer.hardware.name
    ui.explorer.hardware = "TPU v5e"
    assert ui.all("hardware")[0].label == "TPU v5e"
    ui.all("hardware")[0].label = "mine"
    assert ui.explorer.hardware is mine


def test_a_dry_run_is_outdated_by_an_edit_and_restored_by_undo():
    ui = Panel(step=step, hardware="h100")
    ui("dry-run")
    ui.finish()
    assert "temporaries" in ui.title
    assert "not counted" not in ui.title
    assert not ui.outdated
    ui("mesh", "2x4")
    assert ui.outdated
    assert "not counted" in ui.title
    ui("forecast-view", "Traffic")
    assert ui.outdated
    assert ui.all("outdated")
    assert "all-reduce" in ui.title
    ui("undo")
    assert not ui.outdated
    assert not ui.all("outdated")
    ui("hardware", "a100")
    assert ui.outdated
    assert ui.explorer.dry_run().hardware.name == "A100"
    assert not ui.outdated


def test_a_click_adopts_a_candidate_with_its_dry_run():
    ui = Panel(step=step, hardware="h100")
    ui("compare")
    ui.finish()
    assert ui.drawing["rows"][0] == "1 × 8"
    ui.click("1 × 8")
    assert ui.explorer.plan == PLAN.replace(mesh="data=1, model=8")
    assert not ui.outdated
    ui("forecast-view", "Memory")
    assert "not counted" not in ui.title
    assert not ui.outdated
    ui("forecast-view", "Traffic")
    ui("devices", "16")
    assert ui.outdated
    ui("forecast-view", "Meshes")
    assert ui.outdated
    assert ui.all("outdated")


@pytest.fixture
def held():
    """An explorer whose step waits, while it is traced, until it is released."""
    entered, released = threading.Event(), threading.Event()

    def slow(w, batch):
        entered.set()
        assert released.wait(120)
        return step(w, batch)

    yield Panel(step=slow, hardware="h100"), entered, released
    released.set()


def test_the_plan_can_be_edited_while_it_compiles(held):
    ui, entered, released = held
    ui("dry-run")
    assert entered.wait(120)
    assert "Compiling" in ui.all("status")[0].value
    assert ui("mesh", "8x1").mesh["data"] == 8
    assert ui.all("dry-run")[0].disabled
    released.set()
    ui.finish()
    assert ui.outdated
    assert not ui.all("dry-run")[0].disabled


def test_stop_keeps_the_shapes_compiled_so_far(held):
    ui, entered, released = held
    ui("compare")
    assert entered.wait(120)
    assert "1 of 4" in ui.all("status")[0].value
    assert ui.all("progress")
    ui("stop")
    released.set()
    ui.finish()
    assert ui.panel.plot.drawing.count("not compiled") == 3
    assert not ui.all("stop")


def test_a_step_that_fails_shows_its_error():
    ui = Panel(step=lambda w, batch: w @ batch)
    ui("dry-run")
    ui.finish()
    assert "TypeError: dot_general" in ui.messages
    assert not ui.all("dry-run")[0].disabled
