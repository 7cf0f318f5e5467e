"""The explorer's dry runs and its last sweep, and whether they still hold."""

import threading
from collections.abc import Callable, Iterable

from jaxviz.figures.step import timing_line
from jaxviz.steps.dry_run import as_compiler, compile_step
from jaxviz.steps.run import DryRun
from jaxviz.steps.search import search
from jaxviz.steps.search.results import Candidate, Search, Sweep, to_code
from jaxviz.steps.search.search import progress_bar, run_search
from jaxviz.steps.step import AnyStep
from jaxviz.widgets.session import State


class Forecast:
    """Compiles the session's step, and keeps each result with the state that it was made for."""

    def __init__(self, compiler: str | None) -> None:
        self._compiler = as_compiler(compiler)
        # Each is kept with its state in one assignment, since another thread may be drawing.
        self.last_run: tuple[State, DryRun] | None = None
        self.last_sweep: tuple[State, Sweep] | None = None

    def candidate_for(self, state: State) -> Candidate | None:
        """The row of the last comparison that has this very step, plan and hardware."""
        last = self.last_sweep
        if last is None or last[0].hardware != state.hardware:
            return None
        swept, found = last
        for candidate in offered(found):
            step = candidate.step or swept.subject.step
            if candidate.plan == state.plan and step is state.subject.step:
                return candidate
        return None

    def run_for(self, state: State) -> DryRun | None:
        """The dry run of this very step and plan on this hardware, if one has been made."""
        if last := self.last_run:
            compiled, run = last
            is_same = (compiled.plan, compiled.hardware) == (state.plan, state.hardware)
            if is_same and compiled.subject.step is state.subject.step:
                return run
        candidate = self.candidate_for(state)
        return candidate.run if candidate else None

    def estimate_for(self, state: State) -> str:
        """A sentence on the step's time, or "" if no dry run tells it."""
        run = self.run_for(state)
        if run is None or (timing := run.timing) is None:
            return ""
        text = timing_line(timing)
        if run.workload and run.workload.microbatches > 1:
            text += f" In {run.workload.microbatches:,} microbatches."
        return f"{text} Compiled, not run."

    def code_for(self, state: State) -> str | None:
        """The plan's code with the step's options, if there is a dry run of it."""
        run = self.run_for(state)
        return to_code(state.plan, run) if run else None

    def untaken_best(self, state: State) -> Candidate | None:
        """The best of a comparison that still holds, unless that is the present plan."""
        if self.last_sweep is None or not self.sweep_holds(state):
            return None
        best = self.last_sweep[1].best
        return None if best is self.candidate_for(state) else best

    def sweep_holds(self, state: State) -> bool:
        """Taking one of its rows does not outdate a comparison."""
        if self.last_sweep is None:
            return False
        swept, found = self.last_sweep
        old, mesh = swept.plan.device_mesh, state.plan.device_mesh
        subjects = [swept.subject.step or swept.subject, *(c.step for c in found.candidates)]
        is_same_subject = any((state.subject.step or state.subject) is x for x in subjects)
        if not is_same_subject or (swept.hardware, old.size) != (state.hardware, mesh.size):
            return False
        if isinstance(found, Search):  # It chose its own rules.
            return True
        return (
            len(old.sizes) == len(mesh.sizes) and state.plan.reshaped(old.axis_sizes) == swept.plan
        )

    def search(self, state: State, report: Callable[[str], None], stop: threading.Event) -> None:
        """`last_sweep` follows the search as it goes."""

        def progress(so_far: Search, line: str) -> None:
            self.last_sweep = (state, so_far)
            report(line)

        step, devices = _step(state), state.plan.device_mesh.size
        found = run_search(step, devices, state.hardware, self._compiler, progress, stop)
        self.last_sweep = (state, found)

    def dry_run(self, state: State, stop: threading.Event | None = None) -> DryRun:
        run = compile_step(_step(state), state.plan, state.hardware, self._compiler, stop)
        self.last_run = (state, run)
        return run

    def sweep(
        self,
        state: State,
        progress: Callable[[list[Candidate]], Iterable[Candidate]] = progress_bar,
        stop: threading.Event | None = None,
    ) -> Sweep:
        tree = state.subject.step or state.subject.placement
        found = search.by_memory(tree, state.plan, None, state.hardware)
        if state.subject.step:
            found = search.with_runs(found, state.subject.step, self._compiler, progress, stop)
        self.last_sweep = (state, found)
        return found


def offered(found: Sweep) -> tuple[Candidate, ...]:
    """Its candidates and, if none fits, the plan that does on more devices."""
    enough = found.enough if isinstance(found, Search) else None
    return (*found.candidates, enough) if enough else found.candidates


def _step(state: State) -> AnyStep:
    assert state.subject.step, "Session.with_step gives a state that has one."
    return state.subject.step
