"""What a search may compile for one step, and which trial comes next."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh, Shape
from jaxviz.placement.records import Placement
from jaxviz.planning.axis_roles import search_axes
from jaxviz.planning.parsing import as_mesh
from jaxviz.steps import stopping
from jaxviz.steps.run import DryRun
from jaxviz.steps.search import analytic_estimate, layouts
from jaxviz.steps.search.analytic_estimate import AnalyticModel, Guess
from jaxviz.steps.search.layouts import Trial, as_fixed, distance, pinned_shapes, trials_of
from jaxviz.steps.step import AnyStep

# These steer only which plans are compiled. They are chosen, and `benchmarks/searching.py` checks
# them against compiling every preset.
#
# A trial's guessed memory must be under a share of the capacity: a smaller one after each trial
# that did not fit, a larger one once one has fitted, and a safe one when adding devices.
_SHARE_AFTER_A_MISS = 0.92
_SHARE_AFTER_A_FIT = 1.05
_SHARE_TO_BE_SURE = 0.8
_MISSES_BEFORE_THE_SMALLEST = 3
_MOST_MISSES = 6  # The other compiles are kept for more devices.
_MUCH_SMALLER = 0.8  # Of the smallest so far.
_ENOUGH_TO_COMPARE = 5
# A real job needs some memory beside XLA's, so a plan that leaves little must gain more.
_TIGHT_SHARE = 0.94
_TIGHT_HANDICAP = 1.01
# The share by which a guess may be too high, for each unit of distance from a compiled trial.
# Where the activations do not follow the plan, XLA may do something that the guess does not.
_UNCERTAINTY_IF_CONSTRAINED = 0.02
_UNCERTAINTY = 0.3
_FARTHEST = 2.0  # A greater distance adds no uncertainty.


class TrialResult(NamedTuple):
    """What a dry run found, in the terms of a guess."""

    trial: Trial
    found: Guess
    fits: bool


class Space:
    """All trials of one step, on any number of devices, with a guess for each.

    `placement` holds the step's arguments, and `axes` names the axes of every mesh.
    """

    def __init__(
        self,
        step: AnyStep,
        devices: int,
        hardware: Hardware,
        fixed: Mapping[str, Any] | None,
        stop: threading.Event | None,
    ) -> None:
        self._hardware, self._stop = hardware, stop
        self._types = layouts.axes_of_step(step, hardware, stop)
        # Explicit code places every value itself, so it would repeat its work along a new axis.
        self.is_explicit = "Explicit" in self._types.values()
        self.axes = search_axes(list(self._types), may_add=not self.is_explicit)
        # An axis with no role stays at 1, unless the step's own mesh has devices along it.
        own = step.own_mesh.sizes if step.own_mesh else {}
        self._unused = {axis: 1 for axis in self.axes.idle if own.get(axis, 1) == 1}
        self.placement = stopping.unless_stopped(lambda: self._arguments(step, devices), stop)
        is_added = self.axes.expert and self.axes.expert not in self._types
        if is_added and not layouts.has_experts(self.placement, self.axes):
            self.axes = self.axes._replace(expert="")
        searched = step.workload.searched if step.workload else ()
        self._is_constrained = bool(step.workload and step.workload.logical_names)
        self._fixed = as_fixed(fixed, self.axes.names, searched)
        options = {name: self._fixed[name] for name in searched if name in self._fixed}
        self._step = step.replace(**options) if options else step
        self._sizes = {name: size for name, size in self._fixed.items() if name not in options}
        self._model = AnalyticModel(hardware)
        self._inferred_demands = analytic_estimate.inferred_demands(self.placement, None)
        self._has_run = False
        self._guesses: dict[Trial, Guess] = {}

    @property
    def fixed_devices(self) -> int:
        """What every number of devices must be a multiple of."""
        return math.prod(self._sizes.values())

    def shapes(self, devices: int) -> list[Shape]:
        return pinned_shapes(devices, self.axes.names, self._unused | self._sizes)

    def chooser(self, devices: int, known: Sequence[TrialResult] = ()) -> "Chooser":
        """`known` are the outcomes on other numbers of devices."""
        meshes = list(map(self._mesh, self.shapes(devices)))

        def all_trials() -> list[Trial]:
            found = layouts.layouts_on(
                meshes, self.placement, self.axes, is_constrained=self._is_constrained
            )
            return trials_of(self._step, list(found), self._fixed)

        trials = stopping.unless_stopped(all_trials, self._stop)
        uncertainty = _UNCERTAINTY_IF_CONSTRAINED if self._is_constrained else _UNCERTAINTY
        return Chooser(trials, self.guess, self._hardware.memory_bytes, uncertainty, known)

    def guess(self, trial: Trial) -> Guess:
        if trial not in self._guesses:
            demands = self._step.demands(trial.variant) or self._inferred_demands
            self._guesses[trial] = self._model.guess(trial, demands)
        return self._guesses[trial]

    def step_for(self, trial: Trial) -> AnyStep:
        chosen = trial.variant.options
        if chosen.items() <= self._step.options.items():
            return self._step
        return self._step.replace(**chosen)

    def learn(self, chooser: "Chooser", trial: Trial, run: DryRun) -> None:
        """Tell the chooser the outcome. The first also shows what a user's step demands."""
        if not self._has_run and self._step.demands(trial.variant) is None:
            self._inferred_demands = analytic_estimate.inferred_demands(self.placement, run)
            self._has_run = True
            self._guesses.clear()
        chooser.outcomes.append(
            TrialResult(trial, self._model.from_run(run), run.fits is not False)
        )

    def _mesh(self, shape: Shape) -> DeviceMesh:
        return as_mesh(dict(zip(self.axes.names, shape, strict=True)), self._types)

    def _arguments(self, step: AnyStep, devices: int) -> Placement:
        """With their roles. One that varies with its mesh is built for the first that it takes."""
        if not step.varies_with_mesh:
            return step.placement
        errors = []
        for shape in pinned_shapes(devices, self.axes.names, self._unused):
            stopping.end_if_abandoned()
            try:
                return step.on(self._mesh(shape), self._hardware).placement
            except Exception as error:
                errors.append(error)
        raise errors[0]


class Chooser:
    """Picks the next trial to compile, from guesses that each dry run makes better.

    `known` are outcomes on another number of devices. They only correct the guesses.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        guess: Callable[[Trial], Guess],
        capacity: int,
        uncertainty: float,
        known: Sequence[TrialResult] = (),
    ) -> None:
        self.untried, self.guess, self.known = list(trials), guess, known
        self.capacity, self.uncertainty = capacity, uncertainty
        self.outcomes: list[TrialResult] = []

    def take(self) -> Trial | None:
        """The trial that promises most, or None if no other is worth compiling."""
        guesses = {trial: self.corrected(trial) for trial in self.untried}
        misses = len(self.outcomes)
        if any(outcome.fits for outcome in self.outcomes):
            trial = self._challenger(guesses) or self._rival(guesses)
        elif misses < _MISSES_BEFORE_THE_SMALLEST:
            trial = self._fastest(guesses, _SHARE_AFTER_A_MISS**misses) or self._smaller(guesses)
        else:
            trial = self._smaller(guesses)
        return self._taken(trial)

    def take_if_it_fits(self) -> Trial | None:
        """The fastest trial with room to spare, or else the smallest if that may fit."""
        guesses = {trial: self.corrected(trial) for trial in self.untried}
        trial = self._fastest(guesses, _SHARE_TO_BE_SURE)
        if trial is None and self._fastest(guesses, 1):
            trial = min(guesses, key=lambda trial: guesses[trial].total_bytes)
        return self._taken(trial)

    def drop(self, shape: Shape) -> None:
        self.untried = [trial for trial in self.untried if trial.layout.shape != shape]

    @property
    def shapes(self) -> set[Shape]:
        """Those that still have a trial."""
        return {trial.layout.shape for trial in self.untried}

    def corrected(self, trial: Trial) -> Guess:
        """The guess, scaled by how wrong the guesses for its nearest neighbours were."""
        guess = self.guess(trial)
        if not (outcomes := [*self.known, *self.outcomes]):
            return guess
        seconds = temporaries = total = 0.0
        for outcome in outcomes:
            # Inverse distance weighting. The offset keeps a distance of 0 finite.
            weight = (distance(trial, outcome.trial) + 0.05) ** -3
            guessed, found = self.guess(outcome.trial), outcome.found
            seconds += weight * _log_ratio(found.seconds, guessed.seconds)
            temporaries += weight * _log_ratio(found.temp_bytes, guessed.temp_bytes)
            total += weight
        return guess._replace(
            seconds=guess.seconds * math.exp(seconds / total),
            temp_bytes=guess.temp_bytes * math.exp(temporaries / total),
        )

    def _taken(self, trial: Trial | None) -> Trial | None:
        if trial:
            self.untried.remove(trial)
        return trial

    def _challenger(self, guesses: dict[Trial, Guess]) -> Trial | None:
        """A trial that is guessed to beat the best so far or, failing that, one that may."""
        best = min(outcome.found.seconds for outcome in self.outcomes if outcome.fits)
        for uncertainty in (0, self.uncertainty):
            trial = self._fastest(guesses, _SHARE_AFTER_A_FIT, uncertainty)
            if trial and self._optimistic_seconds(trial, guesses[trial], uncertainty) < best:
                return trial
        return None

    def _rival(self, guesses: dict[Trial, Guess]) -> Trial | None:
        """The best of another kind. It tests the arithmetic, and shows what the winner gains."""
        is_predictable = self.outcomes[0].trial.layout.is_constrained
        if is_predictable and len(self.outcomes) >= _ENOUGH_TO_COMPARE:
            return None
        unlike = {trial: guess for trial, guess in guesses.items() if self._nearest(trial) >= 1}
        return self._fastest(unlike, _TIGHT_SHARE)

    def _fastest(
        self, guesses: dict[Trial, Guess], share: float, uncertainty: float = 0
    ) -> Trial | None:
        fitting = [
            trial
            for trial, guess in guesses.items()
            if self._optimistic_bytes(trial, guess, uncertainty) <= share * self.capacity
            and guess.argument_bytes <= self.capacity
        ]

        def cost(trial: Trial) -> tuple[float, float]:
            return self._optimistic_seconds(trial, guesses[trial], uncertainty), guesses[
                trial
            ].total_bytes

        return min(fitting, key=cost, default=None)

    def _smaller(self, guesses: dict[Trial, Guess]) -> Trial | None:
        """The trial that may take the least memory, if that may fit or come much closer."""
        least_bytes = {
            trial: self._optimistic_bytes(trial, guesses[trial], self.uncertainty)
            for trial in guesses
        }
        trial = min(least_bytes, key=least_bytes.__getitem__, default=None)
        if trial is None or not self.outcomes:
            return trial
        least = min(outcome.found.total_bytes for outcome in self.outcomes)
        is_worth_it = least_bytes[trial] < max(_MUCH_SMALLER * least, self.capacity)
        return trial if is_worth_it and len(self.outcomes) < _MOST_MISSES else None

    def _optimistic_bytes(self, trial: Trial, guess: Guess, uncertainty: float) -> float:
        return guess.argument_bytes + guess.temp_bytes * self._discount(trial, uncertainty)

    def _optimistic_seconds(self, trial: Trial, guess: Guess, uncertainty: float) -> float:
        """The least time that it may take. A trial unlike all so far may hold a surprise."""
        handicap = _TIGHT_HANDICAP if guess.total_bytes > _TIGHT_SHARE * self.capacity else 1
        return guess.seconds * handicap * self._discount(trial, uncertainty)

    def _discount(self, trial: Trial, uncertainty: float) -> float:
        return 1 - uncertainty * min(self._nearest(trial), _FARTHEST)

    def _nearest(self, trial: Trial) -> float:
        return min((distance(trial, outcome.trial) for outcome in self.outcomes), default=0)


def _log_ratio(found: float, guessed: float) -> float:
    return math.log(found / guessed) if found and guessed else 0.0
