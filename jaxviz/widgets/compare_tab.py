"""The Compare tab: other plans for the same devices, from a search or a sweep."""

from collections.abc import Iterator

import ipywidgets as w

from jaxviz.figures import cards
from jaxviz.figures.candidates import draw_candidates
from jaxviz.hardware.accelerators import Hardware
from jaxviz.search.results import Candidate, Search, Sweep
from jaxviz.widgets.compile_tab import CompileTab
from jaxviz.widgets.controls import (
    Controller,
    column,
    mark_if,
    reveal_if,
    row,
    show_choices,
    show_if,
)
from jaxviz.widgets.forecast import offered
from jaxviz.widgets.plot import Plot
from jaxviz.widgets.subject import Subject

COMPARE = "Compare"
_FIGURE_HEIGHT = 440


class CompareTab(CompileTab):
    """`find` is on show beside the tabs, whichever is open."""

    tab = COMPARE

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.find = self.button("find", "Find the best plan", self._find)
        self.start = self.button("compare", "Compare meshes", self._compare)
        self.take = self.choice("take", "Take", self._adopt)
        self.plot, self.facts = Plot(controller.callback(self._adopt)), w.HTML()
        self.result = column(self.plot, self.facts, name="result")
        controls = row(self.start, self.stop, self.progress, self.take)
        self.box = column(controls, self.result, name="forecast")

    def show(self) -> None:
        reveal_if(self.find, self.session.subject.can_compile)
        self.find.disabled = self.start.disabled = self.worker is not None
        super().show()

    def refresh(self) -> None:
        state, last = self.session.state, self.forecast.last_sweep
        found = last[1] if last else None
        is_outdated = found is not None and not self.forecast.sweep_holds(state)
        renew = self.find if isinstance(found, Search) else self.start
        self.show_progress(renew, is_outdated, _hint(found))
        mark_if(self.result, "outdated", is_outdated)
        show_if(self.result, found is not None)
        show_if(self.plot, bool(found and found.candidates))
        reveal_if(self.take, bool(found and found.candidates))
        if found is None:
            return
        self.facts.value = cards.facts_card(found) if self.worker is None else ""
        present = self.forecast.candidate_for(state)
        labels = [(candidate.label, candidate.label) for candidate in offered(found)]
        show_choices(self.take, [("A plan…", ""), *labels], present.label if present else "")
        if found.candidates:
            drawing, shown = draw_candidates(found, present, _FIGURE_HEIGHT)
            self.plot.draw(drawing, [candidate.label for candidate in shown])

    def _adopt(self, label: str) -> None:
        session, last = self.session, self.forecast.last_sweep
        chosen = [c for c in offered(last[1]) if c.label == label] if last else []
        if not (last and chosen):
            return
        candidate = chosen[0]
        if not isinstance(last[1], Search):
            # Only the shape is taken, so that edits made since the comparison stay.
            if len(candidate.shape) != len(session.plan.mesh):
                raise ValueError("The mesh has other axes now. Press Compare meshes again.")
            session.edit(session.plan.reshaped(candidate.shape))
        elif candidate.step and self.forecast.sweep_holds(session.state):
            subject = Subject.of_step(candidate.step, candidate.plan.device_mesh)
            session.edit(candidate.plan, subject=subject.with_roles(session.subject.roles))
        else:
            raise ValueError("That plan was for another run. Press Find the best plan again.")
        if run := self.forecast.run_for(session.state):
            self.forecast.last_run = (session.state, run)

    def _find(self) -> None:
        if self.session.state.hardware is None:
            self.session.commit(hardware=Hardware.preset("h100"))
            self.controller.say("No hardware was chosen, so this is for H100s.")
        state = self.session.with_step()
        self.controller.tab = COMPARE
        self.in_background(lambda: self.forecast.search(state, self._show_so_far, self.stopping))

    def _show_so_far(self, line: str) -> None:
        with self.controller.lock:
            self.report(line)
            self.controller.redraw()

    def _compare(self) -> None:
        state = self.session.state
        if state.subject.step is None:  # Instant without a step.
            self.forecast.sweep(state, iter)
        else:
            self.in_background(lambda: self.forecast.sweep(state, self._counted, self.stopping))

    def _counted(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        for number, candidate in enumerate(candidates, 1):
            self.report(f"Compiling {number} of {len(candidates)}: {candidate.label}")
            yield candidate


def _hint(found: Sweep | None) -> str:
    if found is None:
        return "Compare meshes tries your rules on every shape of these devices."
    if not isinstance(found, Search):
        return "Click a row to take that shape."
    if found.best:
        stopped = "" if found.is_complete else "Stopped early. "
        return f"{stopped}Click a row to take that plan."
    return f"Nothing fits. {found.shortfall}" if found.is_complete else "Stopped early."
