"""`make pictures`: run the code of tour.md in a real JupyterLab, and picture what it shows."""

import re
import tempfile
from pathlib import Path

from tests.lab import expect, running_lab

DOCS = Path(__file__).parent
_CODE_AND_PICTURE = re.compile(r"```python\n(.*?)```\s+!\[.*?\]\((.*?)\)", re.DOTALL)


def main() -> None:
    cells, pictures = zip(
        *_CODE_AND_PICTURE.findall((DOCS / "tour.md").read_text(encoding="utf-8")), strict=True
    )
    with (
        tempfile.TemporaryDirectory() as home,
        running_lab(Path(home)) as lab,
        lab.notebook(*cells, width=1400, height=6000) as notebook,
    ):
        page = notebook.page
        outputs = page.locator(".jp-CodeCell .jp-OutputArea")
        expect(outputs.nth(len(cells) - 1).locator(".gtitle")).to_be_visible()
        ui = notebook.explorer()
        ui.click_row("model/layers/*/mlp/down/kernel")
        expect(ui.selected).to_contain_text("f32[512,128]")
        page.mouse.move(0, 0)
        page.add_style_tag(content=".jp-OutputPrompt {display: none}")
        page.wait_for_timeout(2000)  # Plots follow the new width.
        for index, picture in enumerate(pictures):
            outputs.nth(index).screenshot(path=DOCS / picture)


if __name__ == "__main__":
    main()
