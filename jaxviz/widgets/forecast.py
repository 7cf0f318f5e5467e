"""The explorer's dry runs and its last sweep, and whether they still hold."""

import threading
from collections.abc import Callable, Iterable

from jaxviz.compiler.dry_run import as_compiler, compile_step
from jaxviz.compiler.result import DryRun
from jaxviz.search import sweep
from jaxviz.search.results import Candidate, Sweep
from jaxviz.widgets.session import State


class Forecast:
    def __init__(self, compiler: str | None) -> None:
        self._compiler = as_compiler(compiler)
        # Each is kept with its state in one assignment, since another thread may be drawing.
        self.last_run: tuple[State, DryRun] | None = None
        self.last_sweep: tuple[State, Sweep] | None = None

    def run_for(self, state: State) -> DryRun | None:
        """The dry run of this very step and plan on this hardware, if one has been made."""
        known = []
        if (last := self.last_run) and last[0].subject.step is state.subject.step:
            known.append((last[0].plan, last[1]))
        if (swept := self.last_sweep) and swept[0].subject.step is state.subject.step:
            known += [(c.plan, c.run) for c in swept[1].candidates if c.run]
        for plan, run in known:
            if plan == state.plan and run.hardware == state.hardware:
                return run
        return None

    def sweep_holds(self, state: State) -> bool:
        """Another shape of the same devices does not outdate a sweep."""
        if self.last_sweep is None:
            return False
        swept, mesh = self.last_sweep[0], state.plan.device_mesh
        old = swept.plan.device_mesh
        return (
            (swept.subject.step or swept.subject) is (state.subject.step or state.subject)
            and swept.hardware == state.hardware
            and (len(old.sizes), old.size) == (len(mesh.sizes), mesh.size)
            and state.plan.reshaped(old.axis_sizes) == swept.plan
        )

    def dry_run(self, state: State, stop: threading.Event | None = None) -> DryRun:
        assert state.subject.step, "Session.with_step() gives a state that has one."
        run = compile_step(state.subject.step, state.plan, state.hardware, self._compiler, stop)
        self.last_run = (state, run)
        return run

    def sweep(
        self,
        state: State,
        progress: Callable[[list[Candidate]], Iterable[Candidate]],
        stop: threading.Event | None = None,
    ) -> Sweep:
        tree = state.subject.step or state.subject.placement
        found = sweep.by_memory(tree, state.plan, None, state.hardware)
        if state.subject.step:
            found = sweep.with_runs(found, state.subject.step, self._compiler, progress, stop)
        self.last_sweep = (state, found)
        return found
