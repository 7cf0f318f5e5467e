"""The explorer and the tour in a real JupyterLab."""

import pytest

import jaxviz as jv

pytestmark = pytest.mark.lab

SETUP = "import jax, numpy as np, jaxviz as jv\nmachine = jv.setup()"
WIDGETS = "len(__import__('ipywidgets').widgets.widget._instances)"


@pytest.fixture
def expect(lab):
    from tests.lab import expect

    return expect


def test_the_tour_redesigns_and_really_places_a_model(lab, expect):
    with lab.notebook(name="00_tour.ipynb") as notebook:
        page = notebook.page
        expect(page.locator(".jv-explorer")).to_have_count(3)
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
        assert notebook.value("losses[-1] < losses[0]")
        expect(page.get_by_text("Out of place: layers/2/attn/q/kernel")).to_be_visible()
        assert "indivisible" in page.locator(".jp-RenderedHTML .jv-error").first.inner_text()

        ui = notebook.explorer()
        ui.choose("preset", "FSDP + tensor parallel")
        expect(ui.map_title).to_contain_text("A preview")
        ui.type("mesh", "2x4")
        expect(ui.map_title).to_contain_text("data=2 (Auto), model=4 (Auto)")

        ui.click_row("model/layers/*/mlp/down/kernel")
        expect(ui.layout_title).to_contain_text("f32[512,128]  P('model', 'data')")
        ui.choose("dimension", "data, model", 0)
        expect(ui.layout_title).to_contain_text("P(('data', 'model'), None)")
        ui.type("spec", "None, model")
        expect(ui.layout_title).to_contain_text("4 shards of (512, 32)")

        ui.type("spec", "P('data'")
        expect(ui.part("side")).to_contain_text("brackets or commas do not pair up")
        expect(ui.field("spec")).to_have_value("P('data'")
        ui.type("mesh", "3x2")
        expect(ui.part("findings")).to_contain_text("indivisible")
        ui.press("Place")
        expect(ui.root).to_contain_text("JAX would refuse this plan")
        ui.press("Undo")
        expect(ui.field("mesh")).to_have_value("data=2, model=4")

        ui.press("Place")
        expect(ui.map_title).to_contain_text("119 leaves on 8")
        expect(ui.map_title).not_to_contain_text("planned")
        for owner in ("['model']", "['opt'].opt_state[0].mu"):
            array = f"explorer.result{owner}.layers[3].mlp.down.kernel[...]"
            shapes = notebook.value(f"[shard.data.shape for shard in {array}.addressable_shards]")
            assert shapes == [[512, 32]] * 8
        assert notebook.value("len(jv.inspect(state).devices)") == 1

        ui.press("Code")
        ui.press("Copy code")
        expect(ui.part("code")).to_contain_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == notebook.value(
            "explorer.plan.to_code()"
        )
        ui.press("Save and load")
        ui.press("Save")
        expect(ui.root).to_contain_text("Saved")
        assert jv.load(lab.folder / "plan.json").mesh == {"data": 2, "model": 4}


def test_rerunning_leaks_no_widgets_and_reloading_keeps_edits(lab, expect):
    with lab.notebook(
        SETUP, "runs = globals().get('runs', 0) + 1\njv.explore((8, 8 * runs))"
    ) as notebook:
        notebook.explorer()
        widgets = notebook.value(WIDGETS)
        for columns in (16, 24):
            notebook.command("notebook:run-all-cells")
            expect(notebook.page.locator(".jv-side .gtitle")).to_contain_text(f"f32[8,{columns}]")
        assert notebook.value(WIDGETS) == widgets

        notebook.explorer().type("spec", "data")
        expect(notebook.explorer().layout_title).to_contain_text("4 shards")
        notebook.command("docmanager:save")
        notebook.page.reload()
        expect(notebook.explorer().layout_title).to_contain_text("4 shards")


def test_names_stay_text_and_figures_suit_the_page(lab, expect):
    names = ["<img src=x onerror=window.hacked=1>", "$x$", "a'b"]
    cells = (
        f"names = {names!r}\ntree = {{name: np.ones(6) for name in names}}",
        "plan = jv.Plan({names[0]: 4, names[1]: 2}, {name: jax.P(names[0]) for name in names})",
        "jv.device_map(plan.preview(tree))",
        "plan.check(tree)",
        "plan",
        "jv.explore(tree, plan)",
    )
    with lab.notebook(SETUP, *cells, dark=True) as notebook:
        page, ui = notebook.page, notebook.explorer()
        figure = page.locator(".js-plotly-plot").first
        for name in names:
            expect(figure.locator(".ytick").get_by_text(name, exact=True)).to_be_visible()
            expect(ui.part("findings")).to_contain_text(name)
        ui.click_row("$x$")
        expect(ui.part("leaf").locator("option:checked")).to_have_text("$x$")
        assert page.evaluate("window.hacked") is None
        assert page.locator(".jp-OutputArea :is(img[src=x], mjx-container)").count() == 0

        buttons = figure.locator(".modebar-btn").evaluate_all(
            "all => all.map(b => b.dataset.title)"
        )
        assert len(buttons) == 1
        assert "Download" in buttons[0]
        assert "255, 255, 255" in ui.map_title.evaluate("text => getComputedStyle(text).fill")
        for plot, holder in ((figure, ui.root), (ui.part("map"), ui.part("map"))):
            drawn = plot.locator(".main-svg").first.bounding_box()["width"]
            assert drawn > 0.93 * holder.bounding_box()["width"]


def test_the_server_wants_its_token(lab):
    page = lab.browser.new_page()
    assert page.request.get(f"{lab.url}api/contents").status == 403
    page.close()


def test_a_failure_notebooks_widgets_rerun_its_check(lab, expect):
    with lab.notebook(name="03_corrupt_copies.ipynb") as notebook:
        widget = notebook.page.locator(".widget-interact")
        expect(widget.locator(".jv-error")).to_contain_text("arrive as zeros")
        widget.locator("select").first.select_option(label="garbage")
        expect(widget.locator(".jv-error")).to_contain_text("arrive as garbage")
        expect(widget.locator(".js-plotly-plot")).to_contain_text("garbage")


STEP = """
from jax.sharding import PartitionSpec as P
import threading
released = threading.Event()

def step(w, batch):
    released.wait(60)
    return w - batch.T @ (batch @ w)

shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8192, 8192), (64, 8192)]]
plan = jv.Plan("data=2, model=2", {"w": P(None, "model"), "batch": P("data")})
explorer = jv.explore(tuple(shapes), plan, step=step, compiler="cpu")
explorer
"""


def test_hardware_a_dry_run_and_comparing_meshes(lab, expect):
    with lab.notebook(SETUP, STEP) as notebook:
        ui = notebook.explorer()
        panel, title = ui.part("forecast"), ui.part("forecast").locator(".gtitle")
        ui.choose("hardware", "TPU v5p")
        expect(title).to_contain_text("are not counted")
        ui.press("Dry run")
        expect(panel).to_contain_text("Compiling…")
        notebook.value("released.set()")
        expect(title).to_contain_text("CPU compiler")
        ui.press("Source lines")
        expect(panel.locator(".ytick")).to_contain_text("return w - batch.T")
        ui.type("devices", "8")
        expect(panel).to_contain_text("Outdated")
        ui.press("Compare meshes")
        expect(title).to_contain_text("best first")
        expect(panel).not_to_contain_text("Outdated")
        row = panel.locator(".ytick").first.bounding_box()
        notebook.page.mouse.click(row["x"] + 200, row["y"] + row["height"] / 2)
        expect(ui.field("mesh")).to_have_value("data=1, model=8")
        expect(panel).to_contain_text("Crossing hosts: 'model'")


def test_a_figure_follows_the_window_and_keeps_its_height(lab, expect):
    with lab.notebook(SETUP, "jv.mesh_map(jv.Plan('4x2'))") as notebook:
        page = notebook.page
        expect(page.locator(".gtitle")).to_be_visible()
        figure = page.locator(".jp-RenderedPlotly")
        before = figure.bounding_box()
        page.set_viewport_size({"width": 1280, "height": 900})
        page.wait_for_timeout(1500)  # A figure that survives gives nothing to wait for.
        assert figure.bounding_box() == before
        notebook.command("application:toggle-left-area")
        wider = f"document.querySelector('.main-svg').clientWidth > {before['width']}"
        page.wait_for_function(wider)
        assert figure.bounding_box()["height"] == before["height"]
