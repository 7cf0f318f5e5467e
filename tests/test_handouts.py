"""Handouts of small notebooks, opened in Chromium with the network blocked."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.lab

ROOT = Path(__file__).parent.parent
INTRODUCTION = """# First lesson
[next](b.ipynb#Second) [script](script.py) [answers](solutions/c.ipynb)"""
CELLS = [
    "import ipywidgets as w, jax, numpy as np, jaxviz as jv\njv.setup();",
    "jv.device_map({'plain </script> figure': np.ones(4)})",
    "explorer = jv.explore((8, 16))\nexplorer",
    "explorer.plan = jv.Plan({'later': 4})",
    """
@w.interact(size=[3, 5])
def vary(size):
    print("printed", size)
    display(jv.device_map({f"leaf{size}": np.ones(size)}))

vary.widget.children[0].value = 5
""",
    """
from jaxviz.widgets.plan_tabs import CodeView
hidden = w.VBox([w.HTML("unseen")], layout={"display": "none"})
closed = w.HTML("unseen")
tabs = w.Tab([w.HTML("unseen"), w.Label("<open tab>")], selected_index=1)
display(w.VBox([w.HBox([w.HTML("<i>nested</i>"), hidden]), tabs]), closed, CodeView(code="a<b"))
closed.close()
""",
]


def write(path, markdown, *code):
    nbformat = pytest.importorskip("nbformat")
    cells = [nbformat.v4.new_markdown_cell(markdown), *map(nbformat.v4.new_code_cell, code)]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def make_handouts(folder):
    command = [sys.executable, "-m", "docs.make_handouts", folder, folder / "out"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_figures_and_widgets_show_without_a_network(lab, tmp_path):
    from tests.lab import expect

    write(tmp_path / "a.ipynb", INTRODUCTION, *CELLS)
    write(tmp_path / "b.ipynb", "# Second")
    write(tmp_path / "solutions/c.ipynb", "# Answers")
    (tmp_path / "script.py").touch()
    done = make_handouts(tmp_path)
    assert done.returncode == 0, done.stderr
    written = {file.name for file in (tmp_path / "out").iterdir()}
    assert written == {"a.html", "b.html", "index.html", "plotly.min.js", "script.py"}

    blocked, errors = [], []
    with lab.browser.new_context() as context:
        context.route(
            lambda url: not url.startswith("file:"),
            lambda route: (blocked.append(route.request.url), route.abort()),
        )
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((tmp_path / "out/index.html").as_uri())
        page.get_by_role("link", name="First lesson").click()
        figures = page.locator(".js-plotly-plot")
        expect(figures).to_have_count(3)
        for index, text in enumerate(["plain </script> figure", "later", "leaf5"]):
            expect(figures.nth(index)).to_be_visible()
            expect(figures.nth(index)).to_contain_text(text)
        shown = "\n".join(page.locator(".jp-Cell-outputWrapper").all_inner_texts())
        for text in ("size 5", "printed 5", "nested", "<open tab>", "a<b"):
            assert text in shown
        for text in ("printed 3", "leaf3", "unseen", "<i>"):
            assert text not in shown
        links = page.locator(".jp-RenderedMarkdown p a").all_inner_texts()
        assert links == ["next", "script"]
        page.get_by_role("link", name="next").click()
        expect(page).to_have_title("Second")
    assert blocked == []
    assert errors == []


def test_an_error_caught_by_a_widget_fails_that_handout_alone(tmp_path):
    write(tmp_path / "a.ipynb", "# Bad", "import ipywidgets\nipywidgets.interact(lambda: 1 / 0)")
    write(tmp_path / "b.ipynb", "# Good")
    done = make_handouts(tmp_path)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr
    assert "a.ipynb" in done.stderr
    assert {file.name for file in tmp_path.glob("out/*.html")} == {"b.html", "index.html"}
