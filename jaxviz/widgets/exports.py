"""Taking a plan away: as code, or as a file."""

from pathlib import Path

import anywidget
import ipywidgets as w
import traitlets

from jaxviz.compiler.loading import load
from jaxviz.planning import parsing
from jaxviz.planning.plan import Plan
from jaxviz.widgets.controls import Controller, Panel, row


class CodeView(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("code_view.js").read_text(encoding="utf-8")
    code = traitlets.Unicode().tag(sync=True)


class CodePanel(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.view = CodeView()
        self.box = w.VBox([self.view.add_class("jv-code"), self.message])

    def refresh(self) -> None:
        self.view.code = self.session.plan.to_code()


class FilePanel(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._may_replace: Path | None = None
        self.path = w.Text("plan.json", description="File").add_class("jv-path")
        save = self.button("save", "Save", self._save, icon="save")
        open_ = self.button("load", "Load", self._load, icon="folder-open")
        self.box = w.VBox([row(self.path, save, open_), self.message])

    def _chosen(self) -> Path:
        if not (name := parsing.parse_name(self.path.value.replace("\\", "/"))):
            raise ValueError("Type a file name first, such as plan.json.")
        return Path(name).expanduser().resolve()

    def _save(self) -> None:
        path = self._chosen()
        confirmed, self._may_replace = path == self._may_replace, path
        if path.is_file() and not confirmed:
            self.say(f"{path} exists. Press Save again to replace it.", "warning")
        else:
            self.session.plan.save(path)
            self.say(f"Saved {path}.", "ok")

    def _load(self) -> None:
        path = self._chosen()
        if not path.is_file():
            raise ValueError(f"There is no file {path}. Check the name.")
        plan = load(path)
        if not isinstance(plan, Plan):
            raise ValueError(
                f"{path.name} is a snapshot or a dry run, not a plan. Open it with jv.load(path)."
            )
        self.session.edit(plan)
        self.say(f"Loaded {path}.", "ok")
