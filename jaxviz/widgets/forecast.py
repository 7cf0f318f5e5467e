"""The explorer's hardware, with its last dry run and sweep and whether they still hold."""

from collections.abc import Callable, Iterable

from jaxviz.compiler.dry_run import as_compiler, compile_step
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import Step
from jaxviz.hardware.accelerators import HardwareLike, as_hardware
from jaxviz.placement.records import Placement
from jaxviz.planning.plan import Plan
from jaxviz.search import sweep
from jaxviz.search.sweep import Candidate, Sweep

MEMORY, TRAFFIC, SOURCES, MESHES = "Memory", "Traffic", "Source lines", "Meshes"
NO_STEP = "A dry run needs your step: jv.explore((state, batch), plan, step=step)."


class Forecast:
    def __init__(self, hardware: HardwareLike, step: Step | None, compiler: str | None) -> None:
        self.hardware = as_hardware(hardware)
        self.step, self._compiler = step, as_compiler(compiler)
        self.forget()

    def forget(self) -> None:
        self.view = MEMORY
        # Each is kept with its plan in one assignment, since another thread may be drawing.
        self.last_run: tuple[Plan, DryRun] | None = None
        self.last_sweep: tuple[Plan, Sweep] | None = None

    def run_for(self, plan: Plan) -> DryRun | None:
        """The dry run of this very plan on this hardware, if one has been made."""
        known = [self.last_run] if self.last_run else []
        if self.last_sweep:
            known += [(c.plan, c.run) for c in self.last_sweep[1].candidates if c.run]
        return next((r for made, r in known if made == plan and r.hardware == self.hardware), None)

    def sweep_holds(self, plan: Plan) -> bool:
        """Another shape of the same devices does not outdate a sweep."""
        if self.last_sweep is None:
            return False
        swept, found = self.last_sweep
        mesh = swept.device_mesh
        return (
            found.hardware == self.hardware
            and (len(plan.mesh), plan.device_mesh.size) == (len(mesh.sizes), mesh.size)
            and plan.reshaped(mesh.axis_sizes) == swept
        )

    def dry_run(self, plan: Plan) -> DryRun:
        if self.step is None:
            raise ValueError(NO_STEP)
        run = compile_step(self.step, plan, self.hardware, self._compiler)
        self.last_run = (plan, run)
        self.view = MEMORY if self.view == MESHES else self.view
        return run

    def sweep(
        self,
        plan: Plan,
        source: Placement,
        progress: Callable[[list[Candidate]], Iterable[Candidate]],
    ) -> Sweep:
        found = sweep.by_memory(source, plan, None, self.hardware)
        if self.step:
            found = sweep.with_runs(found, self.step, self._compiler, progress)
        self.last_sweep, self.view = (plan, found), MESHES
        return found
