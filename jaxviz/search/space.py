"""All that a search may choose for one step, and what it has learned of that step so far."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jaxviz.compiler import stopping
from jaxviz.compiler.result import DryRun
from jaxviz.compiler.step import PerMesh, Step
from jaxviz.compiler.workload import OPTIONS
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.records import Placement
from jaxviz.placement.shapes import Shape
from jaxviz.planning.parts import as_mesh
from jaxviz.search import axes, demands, layouts
from jaxviz.search.arithmetic import Arithmetic, Guess
from jaxviz.search.chooser import Chooser, Outcome
from jaxviz.search.shapes import as_fixed, pinned_shapes
from jaxviz.search.trials import Trial, trials_of

# A training step's activations follow the plan. In any other step XLA may do something else.
_DOUBT_IN_TRAINING, _DOUBT = 0.02, 0.3


class Space:
    """`placement` holds the step's arguments, and `axes` names the axes of every mesh."""

    def __init__(
        self,
        step: Any,
        devices: int,
        hardware: Hardware,
        fixed: Mapping[str, Any] | None,
        stop: threading.Event | None,
    ) -> None:
        self._hardware, self._stop = hardware, stop
        named = axes.named_by(step, hardware, stop)
        self.axes = axes.with_duties(named)
        self.placement = stopping.unless_stopped(
            lambda: _arguments(step, devices, self.axes, hardware), stop
        )
        if not (self.axes.expert in named or layouts.has_experts(self.placement, self.axes)):
            self.axes = self.axes._replace(expert="")
        self._fixed = as_fixed(fixed, self.axes.names, OPTIONS if step.training else ())
        options = {name: self._fixed[name] for name in OPTIONS if name in self._fixed}
        self._step = step.replace(**options) if options else step
        self._sizes = {name: size for name, size in self._fixed.items() if name not in options}
        self._arithmetic = Arithmetic(hardware)
        self._demands = None if step.training else demands.of_any(self.placement, None)
        self._has_run = False
        self._guesses: dict[Trial, Guess] = {}

    @property
    def fixed_devices(self) -> int:
        """What every number of devices must be a multiple of."""
        return math.prod(self._sizes.values())

    def shapes(self, devices: int) -> list[Shape]:
        pinned = dict.fromkeys(self.axes.idle, 1) | self._sizes
        return pinned_shapes(devices, self.axes.names, pinned)

    def chooser(self, devices: int, known: Sequence[Outcome] = ()) -> Chooser:
        """`known` are the outcomes on other numbers of devices."""
        shapes, is_ours = self.shapes(devices), self._step.training is not None

        def all_trials() -> list[Trial]:
            found = layouts.layouts_on(shapes, self.placement, self.axes, is_constrained=is_ours)
            return trials_of(self._step, list(found), self._fixed)

        trials = stopping.unless_stopped(all_trials, self._stop)
        doubt = _DOUBT_IN_TRAINING if is_ours else _DOUBT
        return Chooser(trials, self.guess, self._hardware.memory_bytes, doubt, known)

    def guess(self, trial: Trial) -> Guess:
        if trial not in self._guesses:
            asked = self._demands or demands.of_training(self._step, **trial.options)
            self._guesses[trial] = self._arithmetic.guess(trial, asked)
        return self._guesses[trial]

    def step_for(self, trial: Trial) -> Step:
        is_same = all(self._step.options[name] == value for name, value in trial.options.items())
        return self._step if is_same else self._step.replace(**trial.options)

    def learn(self, chooser: Chooser, trial: Trial, run: DryRun) -> None:
        if self._demands and not self._has_run:
            self._demands, self._has_run = demands.of_any(self.placement, run), True
            self._guesses.clear()
        chooser.outcomes.append(Outcome(trial, self._arithmetic.found(run), run.fits is not False))


def _arguments(step: Step, devices: int, named: axes.Axes, hardware: Hardware) -> Placement:
    """With their roles. A step that is built for each mesh is built for the first that it takes."""
    if not isinstance(step, PerMesh):
        return step.placement
    errors = []
    for shape in pinned_shapes(devices, named.names, dict.fromkeys(named.idle, 1)):
        stopping.end_if_abandoned()
        try:
            mesh = as_mesh(dict(zip(named.names, shape, strict=True)))
            return step.on(mesh, hardware).placement
        except Exception as error:
            errors.append(error)
    raise errors[0]
