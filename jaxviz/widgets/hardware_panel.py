"""Hardware, Dry run and Compare meshes, over one figure that shows what they found."""

import threading
from collections.abc import Callable, Iterator

import ipywidgets as w

from jaxviz.compiler.result import DryRun
from jaxviz.figures import cards
from jaxviz.figures.candidates import draw_candidates
from jaxviz.figures.memory import draw_memory
from jaxviz.figures.traffic import draw_sources, draw_traffic
from jaxviz.hardware import accelerators as hardware
from jaxviz.hardware import hosts
from jaxviz.search.sweep import Candidate
from jaxviz.text import shape_text
from jaxviz.widgets.controls import Controller, Panel, column, row, show_choices, show_if
from jaxviz.widgets.forecast import MEMORY, MESHES, NO_STEP, SOURCES, TRAFFIC
from jaxviz.widgets.plot import Plot

_CHOICES = [
    ("none", ""),
    *((preset.name, name) for name, preset in hardware.PRESETS.items()),
    ("this machine", hardware.ATTACHED),
]
_OWN = "own"


class HardwarePanel(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.forecast = self.session.forecast
        self._known: dict[str, hardware.Hardware | None] = {"": None, **hardware.PRESETS}
        self._stopping = threading.Event()
        self.worker: threading.Thread | None = None
        self.hardware = self.choice("hardware", self._choose, description="Hardware")
        self.run = self.button("dry-run", "Dry run", self._dry_run, icon="cogs")
        self.run.tooltip = "Compile the step for this plan" if self.forecast.step else NO_STEP
        self.compare = self.button("compare", "Compare meshes", self._compare, icon="sort")
        self.progress = w.IntProgress().add_class("jv-progress")
        self.status = w.HTML().add_class("jv-hint").add_class("jv-status")
        self.stop = self.button("stop", "Stop", self._stop, icon="stop")
        self.view = self.choice("forecast-view", self._look, w.ToggleButtons)
        self.outdated, self.facts, self.plot = w.HTML(), w.HTML(), Plot(self.callback(self._adopt))
        self.result = column(self.plot, self.facts, name="result")
        controls = (self.hardware, self.run, self.compare, self.progress, self.status, self.stop)
        parts = (row(*controls), self.message, self.view, self.outdated, self.result)
        self.box = column(*parts, name="forecast")

    def refresh(self) -> None:
        forecast, plan = self.forecast, self.session.plan
        self._show_controls()
        run = forecast.run_for(plan)
        if run:  # It may be a sweep's. After an edit it stays on show, marked as outdated.
            forecast.last_run = (plan, run)
        last = forecast.last_run[1] if forecast.last_run else None
        views = [MEMORY, *[TRAFFIC, SOURCES] * bool(last), *[MESHES] * bool(forecast.last_sweep)]
        view = forecast.view if forecast.view in views else MEMORY
        show_choices(self.view, [(name, name) for name in views], view)
        show_if(self.view, len(views) > 1)
        is_shown = bool(forecast.hardware or len(views) > 1)
        show_if(self.result, is_shown)
        is_old = not forecast.sweep_holds(plan) if view == MESHES else bool(last and not run)
        button = (self.compare if view == MESHES else self.run).description
        warning = f"Outdated: the plan or the hardware has changed. Press {button} again."
        self.outdated.value = cards.notice(warning, "warning") if is_old else ""
        (self.result.add_class if is_old and view != MEMORY else self.result.remove_class)(
            "jv-outdated"
        )
        if is_shown:
            self._draw(view, run if view == MEMORY else last)

    def _show_controls(self) -> None:
        forecast = self.forecast
        if forecast.hardware not in self._known.values():
            self._known[_OWN] = forecast.hardware
        own = [(mine.name, _OWN)] if (mine := self._known.get(_OWN)) else []
        chosen = next(name for name, known in self._known.items() if known == forecast.hardware)
        show_choices(self.hardware, _CHOICES + own, chosen)
        is_busy = self.worker is not None
        self.run.disabled = self.compare.disabled = is_busy
        show_if(self.progress, is_busy and self.progress.max > 1)
        show_if(self.stop, is_busy and self.progress.max > 1)
        if not is_busy:
            mesh = self.session.plan.device_mesh
            where = hosts.describe(mesh, forecast.hardware) if forecast.hardware else ""
            self.status.value = cards.text(where)

    def _draw(self, view: str, run: DryRun | None) -> None:
        session, swept = self.session, self.forecast.last_sweep
        if view == MESHES and swept:
            drawing, shown = draw_candidates(swept[1], session.plan.device_mesh.axis_sizes)
            self.plot.draw(drawing, [shape_text(candidate.shape) for candidate in shown])
            self.facts.value = cards.facts_card(swept[1])
            return
        if run and view != MEMORY:
            self.plot.draw(draw_traffic(run) if view == TRAFFIC else draw_sources(run))
        else:
            self.plot.draw(draw_memory(session.preview, self.forecast.hardware, run))
        self.facts.value = cards.facts_card(run) if run else ""

    def _choose(self, name: str) -> None:
        if name not in self._known:
            self._known[name] = hardware.Hardware.preset(name)
        self.forecast.hardware = self._known[name]

    def _look(self, view: str) -> None:
        self.forecast.view = view

    def _adopt(self, clicked: str) -> None:
        candidates = self.forecast.last_sweep[1].candidates if self.forecast.last_sweep else ()
        for candidate in candidates:
            if shape_text(candidate.shape) == clicked:
                self.session.edit(candidate.plan)

    def _dry_run(self) -> None:
        if self.forecast.step is None:
            raise ValueError(NO_STEP)
        plan = self.session.plan
        self._in_background(lambda: self.forecast.dry_run(plan))

    def _compare(self) -> None:
        plan, source = self.session.plan, self.session.source
        if self.forecast.step is None:  # Instant without a step.
            self.forecast.sweep(plan, source, iter)
        else:
            self._in_background(lambda: self.forecast.sweep(plan, source, self._progress))

    def _in_background(self, work: Callable[[], object]) -> None:
        """Compiling takes seconds to minutes, during which the plan can still be edited."""

        def run() -> None:
            failure = None
            try:
                work()
            except Exception as error:
                failure = error
            with self.controller.acting(), self.reporting():
                self.worker = None
                if failure:
                    raise failure

        if self.worker is None:
            self._stopping.clear()
            self.progress.max = 1
            self.status.value = "Compiling…"
            self.worker = threading.Thread(target=run, daemon=True)
            self.worker.start()

    def _progress(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        for done, candidate in enumerate(candidates):
            if self._stopping.is_set() or self not in self.controller.panels:
                return
            with self.controller.lock:
                self.progress.max, self.progress.value = len(candidates), done
                self.status.value = (
                    f"Compiling {shape_text(candidate.shape)}, {done + 1} of {len(candidates)}…"
                )
                self._show_controls()
            yield candidate

    def _stop(self) -> None:
        self._stopping.set()
        self.status.value = "Stopping after this shape…"
