"""`make pictures`: take the pictures in the docs from a real JupyterLab."""

import tempfile
from pathlib import Path

from tests.lab import expect, running_lab

IMAGES = Path(__file__).with_name("images")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as home,
        running_lab(Path(home)) as lab,
        lab.notebook(name="00_tour.ipynb", width=1500, height=1400) as notebook,
    ):
        page = notebook.page
        expect(page.locator(".jv-explorer")).to_have_count(3)
        ui = notebook.explorer()
        ui.choose("preset", "FSDP + tensor parallel")
        expect(ui.map_title).to_contain_text("A preview")
        ui.click_row("model/layers/*/mlp/down/kernel")
        expect(ui.layout_title).to_contain_text("f32[512,128]")
        ui.choose("dimension", "whole", 1)
        expect(ui.layout_title).to_contain_text("replicas of each")
        ui.press("Place")
        expect(ui.map_title).not_to_contain_text("A preview")
        page.mouse.move(0, 0)
        top, body = ui.root.bounding_box(), ui.part("body").bounding_box()
        assert top and body
        top["height"] = body["y"] + body["height"] - top["y"]
        page.screenshot(path=IMAGES / "explorer.png", clip=top)
        stray = page.locator(".js-plotly-plot", has_text="Out of place")
        stray.screenshot(path=IMAGES / "device-map.png")


if __name__ == "__main__":
    main()
