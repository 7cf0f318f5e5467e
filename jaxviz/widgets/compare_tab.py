"""The Compare tab: other plans for the same devices."""

from collections.abc import Iterator

import ipywidgets as w

from jaxviz.figures import cards
from jaxviz.figures.candidates import draw_candidates
from jaxviz.search.results import Candidate
from jaxviz.text import shape_text
from jaxviz.widgets.compile_tab import CompileTab
from jaxviz.widgets.controls import Controller, column, mark_if, row, show_if
from jaxviz.widgets.plot import Plot

COMPARE = "Compare"


class CompareTab(CompileTab):
    tab = COMPARE

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.start = self.button("compare", "Compare meshes", self._compare)
        self.plot, self.facts = Plot(controller.callback(self._adopt)), w.HTML()
        self.result = column(self.plot, self.facts, name="result")
        self.box = column(row(self.start, self.stop, self.progress), self.result, name="forecast")

    def refresh(self) -> None:
        swept = self.forecast.last_sweep
        is_outdated = swept is not None and not self.forecast.sweep_holds(self.session.state)
        hint = "Click a row to take that shape." if swept else "Tries every shape of these devices."
        self.show_progress(self.start, is_outdated, hint)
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
            self.report(f"Compiling {shape}, {number} of {len(candidates)}…")
            yield candidate
