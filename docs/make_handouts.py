"""`make handouts`: run the notebooks, and write them as HTML that needs no kernel or network."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import nbformat
from bs4 import BeautifulSoup
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbclient.output_widget import OutputWidget
from nbconvert import HTMLExporter
from nbformat import NotebookNode, v4
from plotly.offline import get_plotlyjs

PLOTLY = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
CELL_SECONDS = 1800
PAGE = HTMLExporter(
    template_file=str(Path(__file__).with_name("handout.html.j2")), embed_images=True
)
OUTPUTS = HTMLExporter(template_file="base.html.j2", exclude_input=True, exclude_output_prompt=True)

State = dict[str, Any]


class CallbackError(Exception):
    """An exception that an Output widget caught, so that its cell seemed to succeed."""


class _Output(OutputWidget):
    def sync_state(self) -> None:
        """Sending outputs back to the kernel can stall nbclient, and nothing there reads them."""


class _Client(NotebookClient):
    def handle_comm_msg(self, outs: list[NotebookNode], msg: State, cell_index: int) -> None:
        super().handle_comm_msg(outs, msg, cell_index)
        if msg["msg_type"] == "comm_close":  # nbclient would keep a finished progress bar.
            self.widget_state.pop(msg["content"]["comm_id"], None)


class Stills:
    """Figures and widgets as HTML, from the widgets' last state."""

    def __init__(self, states: dict[str, State]) -> None:
        self._states = states

    def outputs(self, outputs: list[State]) -> Iterator[NotebookNode]:
        for output in outputs:
            data = output.get("data", {})
            if WIDGET in data:
                yield _html(self._widget(data[WIDGET]["model_id"]))
            elif PLOTLY in data:
                yield _html(data.get("text/html", "") + _figure(data[PLOTLY]))
            else:
                yield nbformat.from_dict(output)

    def _state(self, reference: str) -> State:
        return self._states.get(reference.removeprefix("IPY_MODEL_"), {})

    def _widget(self, reference: str) -> str:
        state = self._state(reference)
        layout = self._state(state.get("layout", ""))
        if not state or layout.get("display") == "none" or layout.get("visibility") == "hidden":
            return ""
        kind = state["_model_name"].removesuffix("Model")
        content = self._content(kind, state)
        if not content:
            return _control(kind, state)
        classes = escape(" ".join([f"still-{kind}", *state.get("_dom_classes", ())]))
        return f'<div class="still {classes}">{content}</div>'

    def _content(self, kind: str, state: State) -> str:
        if "selected_index" in state:  # Tabs, accordions and stacks show one child at most.
            if (index := state["selected_index"]) is None:
                return ""
            title = "".join(state["titles"][index : index + 1])
            return f"<b>{escape(title)}</b>{self._widget(state['children'][index])}"
        if "children" in state:
            return "".join(map(self._widget, state["children"]))
        if kind == "Output":
            return self._captured(state["outputs"])
        if kind in ("HTML", "HTMLMath"):
            return state["value"]
        if state.get("drawing"):
            return _figure(json.loads(state["drawing"]))
        code = state["value"] if kind == "Textarea" else state.get("code")
        return f"<pre>{escape(code)}</pre>" if code else ""

    def _captured(self, outputs: list[State]) -> str:
        for output in outputs:
            if output["output_type"] == "error":
                raise CallbackError(f"A widget raised {output['ename']}: {output['evalue']}")
        cell = v4.new_code_cell(outputs=list(self.outputs(outputs)))
        return OUTPUTS.from_notebook_node(v4.new_notebook(cells=[cell]))[0] if outputs else ""


def _control(kind: str, state: State) -> str:
    """A control's setting, which says what the figure beside it shows. Buttons have none."""
    value = state.get("value")
    if (index := state.get("index")) is not None:
        chosen = index if isinstance(index, list) else [index]
        value = ", ".join(state["_options_labels"][i] for i in chosen)
    if value in (None, "") or kind == "Password":
        return ""
    if isinstance(value, bool):
        value = "yes" if value else "no"
    text = escape(str(value))
    shown = text if kind == "Label" else f"<samp>{text}</samp>"
    return f'<span class="still-control">{escape(state.get("description", ""))} {shown}</span>'


def _figure(figure: State) -> str:
    return f'<div class="still-figure" data-figure="{escape(json.dumps(figure))}"></div>'


def _html(markup: str) -> NotebookNode:
    return v4.new_output("display_data", {"text/html": markup})


def execute(source: Path) -> NotebookNode:
    """The notebook after a run, with HTML in place of its figures and widgets."""
    notebook = nbformat.read(source, as_version=4)
    client = _Client(notebook, timeout=CELL_SECONDS, kernel_name="python3")
    client.widget_registry["@jupyter-widgets/output"]["OutputModel"] = _Output
    # Other plotly renderers add script tags that fetch from the web.
    client.execute(cwd=str(source.parent), env=os.environ | {"PLOTLY_RENDERER": "plotly_mimetype"})
    notebook.metadata.pop("widgets", None)
    stills = Stills(client.widget_state)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(stills.outputs(cell.outputs))
    return notebook


def write(notebook: NotebookNode, target: Path, sources: Path) -> str:
    """Write one page with the files that it links to, and return its title."""
    resources = {"metadata": {"name": target.stem, "path": str(sources)}}
    page = BeautifulSoup(PAGE.from_notebook_node(notebook, resources)[0], "html.parser")
    for link in page.select(".jp-RenderedMarkdown a[href]"):
        url = urlsplit(str(link["href"]))
        if url.scheme or url.netloc or not url.path:
            continue
        file = sources / unquote(url.path)
        if file.parent != sources or not file.is_file():
            link.unwrap()  # Solutions and the manual are not handed out.
        elif file.suffix == ".ipynb":
            link["href"] = url._replace(path=url.path.removesuffix("ipynb") + "html").geturl()
        else:
            shutil.copyfile(file, target.with_name(file.name))
    heading = page.select_one("h1")
    title = heading.get_text().rstrip("¶") if heading else target.stem
    page.select("title")[0].string = title
    target.write_text(str(page), encoding="utf-8")
    return title


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", type=Path, help="a folder; its subfolders are left out")
    parser.add_argument("handouts", type=Path, help="the folder to write")
    arguments = parser.parse_args()
    sources, folder = arguments.notebooks.resolve(), arguments.handouts
    notebooks = sorted(sources.glob("*.ipynb"))
    if not notebooks:
        sys.exit(f"There are no notebooks in {sources}.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plotly.min.js").write_text(get_plotlyjs(), encoding="utf-8")
    rows, failed = [], []
    for source in notebooks:
        print(f"Running {source.name}", flush=True)
        target = folder / f"{source.stem}.html"
        target.unlink(missing_ok=True)
        try:
            title = write(execute(source), target, sources)
        except (CellExecutionError, CellTimeoutError, DeadKernelError, CallbackError) as error:
            print(error, file=sys.stderr)
            failed.append(source.name)
        else:
            rows.append(f"- `{source.stem}` [{escape(title)}](<{source.name}>)")
    index = v4.new_markdown_cell("\n".join(["# jaxviz handouts", "", *rows]))
    write(v4.new_notebook(cells=[index]), folder / "index.html", sources)
    print(f"Wrote {folder / 'index.html'}")
    if failed:
        sys.exit(f"These failed and have no handout: {', '.join(failed)}")


if __name__ == "__main__":
    main()
