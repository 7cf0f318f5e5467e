"""The tabs that show a plan as text: its findings, its code and its file."""

from pathlib import Path

import anywidget
import ipywidgets as w
import traitlets

from jaxviz.figures import cards
from jaxviz.files import load
from jaxviz.planning import parsing
from jaxviz.planning.plan import Plan
from jaxviz.widgets.controls import (
    FINDINGS,
    Controller,
    Panel,
    column,
    named,
    reveal_if,
    row,
)


class FindingsTab(Panel):
    """Every finding, of which the status line shows the count."""

    tab = FINDINGS

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.box = named(w.HTML(), "findings")

    def refresh(self) -> None:
        parts = []
        for heading, report in self.controller.reports().items():
            parts.append(f"<h4>{heading}</h4>{cards.report_card(report)}")
        if changes := self.session.plan.changes:
            parts.append(cards.notice("\n".join(changes)))
        if self.controller.run is None:
            parts.append(cards.notice("Not checked: what your step does. A dry run does that."))
        self.box.value = "".join(parts)


class CodeView(anywidget.AnyWidget):
    """Code with a button that copies it."""

    _esm = Path(__file__).with_name("code_view.js").read_text(encoding="utf-8")
    code = traitlets.Unicode().tag(sync=True)


class CodeTab(Panel):
    tab = "Code"

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.hint, self.view = w.HTML(), named(CodeView(), "code")
        self.box = column(self.hint, self.view, name="export")

    def refresh(self) -> None:
        state, forecast = self.session.state, self.controller.forecast
        code = forecast.code_for(state) if forecast else None
        self.view.code = code or state.plan.to_code(state.subject.placement)
        self.hint.value = ""
        if forecast and (best := forecast.untaken_best(state)):
            words = f"This is your present plan. For the best, take {best.label} in Compare."
            self.hint.value = cards.notice(words)


class FileTab(Panel):
    tab = "File"

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._asked_about: Path | None = None
        self.path = named(w.Text("plan.json", description="Plan file"), "path")
        save = named(self.button("save", "Save", self._save), "once")
        # A button of its own, so that a second click on Save cannot answer the question.
        self.replace = self.button("replace", "Replace", self._replace, button_style="warning")
        controls = row(self.path, save, self.button("load", "Load", self._load), self.replace)
        self.box = column(controls)

    def refresh(self) -> None:
        reveal_if(self.replace, self._asked_about is not None)

    def _chosen(self) -> Path:
        if not (name := parsing.parse_name(self.path.value.replace("\\", "/"))):
            raise ValueError("Type a file name first, such as plan.json.")
        return Path(name).expanduser().resolve()

    def _save(self, may_replace: Path | None = None) -> None:
        self._asked_about, path = None, self._chosen()
        if path.is_file() and path != may_replace:
            self._asked_about = path
            self.controller.say(f"{path} exists. Press Replace to overwrite it.", "warning")
        else:
            self.session.plan.save(path)
            unsaved, workload = "", self.session.subject.workload
            if workload and workload.searched:
                searched = " and ".join(workload.searched)
                unsaved = f" It holds the plan alone: {searched} are in the Code tab."
            self.controller.say(f"Saved {path}.{unsaved}", "ok")

    def _replace(self) -> None:
        self._save(self._asked_about)

    def _load(self) -> None:
        self._asked_about, path = None, self._chosen()
        if not path.is_file():
            raise ValueError(f"There is no file {path}. Check the name.")
        plan = load(path)
        if not isinstance(plan, Plan):
            raise ValueError(
                f"{path.name} is a snapshot or a dry run, not a plan. Open it with jv.load(path)."
            )
        self.session.edit(plan)
        self.controller.say(f"Loaded {path}.", "ok")
