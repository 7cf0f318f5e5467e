"""The two tabs that compile: Step makes a dry run of the plan, and Compare sweeps its shapes."""

import threading
from collections.abc import Callable, Iterator

import ipywidgets as w

from jaxviz.compiler.stopping import Stopped
from jaxviz.figures import cards
from jaxviz.figures.candidates import draw_candidates
from jaxviz.figures.memory import draw_memory
from jaxviz.figures.traffic import draw_sources, draw_traffic
from jaxviz.hardware import hosts
from jaxviz.search.sweep import Candidate
from jaxviz.text import shape_text
from jaxviz.widgets.controls import (
    Controller,
    Panel,
    column,
    mark_if,
    named,
    reveal_if,
    row,
    show_if,
)
from jaxviz.widgets.forecast import NO_STEP, require_step
from jaxviz.widgets.plot import Plot

STEP, COMPARE = "Step", "Compare"
_VIEWS = {"Memory": None, "Traffic": draw_traffic, "Source lines": draw_sources}


class _CompileTab(Panel):
    """A button that starts work in the background, over a figure and its facts."""

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.forecast = controller.forecast
        self.worker: threading.Thread | None = None
        self.stopping = threading.Event()
        self.stop = self.button("stop", "Stop", self.stopping.set)

    def close(self) -> None:
        self.stopping.set()

    def arrange(self, start: w.Button, plot: Plot, *controls: w.Widget) -> None:
        self.start, self.plot, self.facts = start, plot, w.HTML()
        self.progress = named(w.HTML(), "progress").add_class("jv-hint")
        self.result = column(plot, self.facts, name="result")
        self.box = column(
            row(start, self.stop, *controls, self.progress), self.result, name="forecast"
        )

    def show_progress(self, is_outdated: bool, otherwise: str) -> None:
        self.start.disabled = self.worker is not None
        reveal_if(self.stop, self.worker is not None)
        if self.worker is None:
            warning = f"Outdated: something has changed. Press {self.start.description} again."
            notice = cards.notice(warning, "warning") if is_outdated else cards.text(otherwise)
            self.progress.value = notice

    def in_background(self, work: Callable[[], object]) -> None:
        """Compiling takes seconds to minutes, during which the plan can still be edited."""

        def run() -> None:
            failure = None
            try:
                work()
            except Stopped:
                pass
            except Exception as error:
                failure = error
            with self.controller.acting(), self.controller.reporting():
                self.worker = None
                if failure:
                    raise failure

        if self.worker is None:
            self.stopping.clear()
            self.progress.value = "Compiling…"
            self.worker = threading.Thread(target=run, daemon=True)
            self.worker.start()


class StepTab(_CompileTab):
    tab = STEP

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.view = self.choice("step-view", "", lambda _: None, w.ToggleButtons, options=[*_VIEWS])
        self.arrange(self.button("dry-run", "Dry run", self._dry_run), Plot(), self.view)

    def refresh(self) -> None:
        state = self.session.state
        current = self.forecast.run_for(state)
        # After an edit the last run's traffic stays on show, marked as outdated.
        run = current or (self.forecast.last_run[1] if self.forecast.last_run else None)
        hint = hosts.describe(state.plan.device_mesh, state.hardware) if state.hardware else ""
        self.show_progress(run is not current, hint if state.subject.step else f"{hint} {NO_STEP}")
        reveal_if(self.view, run is not None)
        if run and (draw := _VIEWS[self.view.value]):
            self.plot.draw(draw(run))
        else:
            run = current
            self.plot.draw(draw_memory(self.session.preview.placement, state.hardware, run))
        self.facts.value = cards.facts_card(run) if run else ""
        mark_if(self.result, "outdated", run is not current)

    def _dry_run(self) -> None:
        state = self.session.state
        require_step(state)
        self.in_background(lambda: self.forecast.dry_run(state, self.stopping))


class CompareTab(_CompileTab):
    tab = COMPARE

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        start = self.button("compare", "Compare meshes", self._compare)
        self.arrange(start, Plot(controller.callback(self._adopt)))

    def refresh(self) -> None:
        swept = self.forecast.last_sweep
        is_outdated = swept is not None and not self.forecast.sweep_holds(self.session.state)
        hint = "Click a row to take that shape." if swept else "Tries every shape of these devices."
        self.show_progress(is_outdated, hint)
        mark_if(self.result, "outdated", is_outdated)
        show_if(self.result, swept is not None)
        if swept:
            drawing, shown = draw_candidates(swept[1], self.session.plan.device_mesh.axis_sizes)
            self.plot.draw(drawing, [candidate.shape for candidate in shown])
            self.facts.value = cards.facts_card(swept[1])

    def _adopt(self, shape: list[int]) -> None:
        """Only the shape is taken, so that edits made since the comparison stay."""
        if len(shape) != len(self.session.plan.mesh):
            raise ValueError("The mesh has other axes now. Press Compare meshes again.")
        self.session.edit(self.session.plan.reshaped(tuple(shape)))
        if run := self.forecast.run_for(self.session.state):
            self.forecast.last_run = (self.session.state, run)

    def _compare(self) -> None:
        state = self.session.state
        if state.subject.step is None:  # Instant without a step.
            self.forecast.sweep(state, iter)
        else:
            self.in_background(lambda: self.forecast.sweep(state, self._counted, self.stopping))

    def _counted(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        for number, candidate in enumerate(candidates, 1):
            shape = shape_text(candidate.shape)
            self.progress.value = f"Compiling {shape}, {number} of {len(candidates)}…"
            yield candidate
