"""What a search may compile for one step, and which trial comes next."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import Shape
from jaxviz.placement.records import Placement
from jaxviz.planning.axis_roles import SearchAxes, search_axes
from jaxviz.planning.parsing import as_mesh
from jaxviz.steps import stopping
from jaxviz.steps.run import DryRun
from jaxviz.steps.search import analytic_estimate, layouts
from jaxviz.steps.search.analytic_estimate import Arithmetic, Guess
from jaxviz.steps.search.layouts import Trial, as_fixed, distance, pinned_shapes, trials_of
from jaxviz.steps.step import AnyStep

# Trials are guessed at a share of capacity: less of it after each miss, and more once one fits.
_SHARE_AFTER_A_MISS, _SHARE_AFTER_A_FIT = 0.92, 1.05
_SHARE_TO_BE_SURE = 0.8
_MISSES_BEFORE_THE_SMALLEST, _MOST_MISSES = 3, 6  # The rest are kept for more devices.
_ENOUGH_TO_COMPARE = 5
_FARTHEST = 2.0
# A real job needs some memory beside XLA's, so a plan that leaves little must gain more.
_TIGHT, _HANDICAP = 0.94, 1.01


class TrialResult(NamedTuple):
    """What a dry run found, in the terms of a guess."""

    trial: Trial
    found: Guess
    fits: bool


class Chooser:
    """`doubt` is the share by which a guess may be too high, for each unit of distance.

    `known` are outcomes on another number of devices. They only correct the guesses.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        guess: Callable[[Trial], Guess],
        capacity: int,
        doubt: float,
        known: Sequence[TrialResult] = (),
    ) -> None:
        self.untried, self.guess, self.known = list(trials), guess, known
        self.capacity, self.doubt = capacity, doubt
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

    def corrected(self, trial: Trial) -> Guess:
        """The guess, scaled by how wrong the guesses for its nearest neighbours were."""
        guess = self.guess(trial)
        if not (outcomes := [*self.known, *self.outcomes]):
            return guess
        seconds = temporaries = total = 0.0
        for outcome in outcomes:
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
        for doubt in (0, self.doubt):
            trial = self._fastest(guesses, _SHARE_AFTER_A_FIT, doubt)
            if trial and self._hoped(trial, guesses[trial], doubt) < best:
                return trial
        return None

    def _rival(self, guesses: dict[Trial, Guess]) -> Trial | None:
        """The best of another kind. It tests the arithmetic, and shows what the winner gains."""
        is_predictable = self.outcomes[0].trial.layout.is_constrained
        if is_predictable and len(self.outcomes) >= _ENOUGH_TO_COMPARE:
            return None
        unlike = {trial: guess for trial, guess in guesses.items() if self._nearest(trial) >= 1}
        return self._fastest(unlike, _TIGHT)

    def _fastest(self, guesses: dict[Trial, Guess], share: float, doubt: float = 0) -> Trial | None:
        fitting = [
            trial
            for trial, guess in guesses.items()
            if self._hoped_bytes(trial, guess, doubt) <= share * self.capacity
            and guess.argument_bytes <= self.capacity
        ]

        def cost(trial: Trial) -> tuple[float, float]:
            return self._hoped(trial, guesses[trial], doubt), guesses[trial].total_bytes

        return min(fitting, key=cost, default=None)

    def _smaller(self, guesses: dict[Trial, Guess]) -> Trial | None:
        """The trial that may take the least memory, if that may fit or come much closer."""
        hoped = {trial: self._hoped_bytes(trial, guesses[trial], self.doubt) for trial in guesses}
        trial = min(hoped, key=hoped.__getitem__, default=None)
        if trial is None or not self.outcomes:
            return trial
        least = min(outcome.found.total_bytes for outcome in self.outcomes)
        is_worth_it = hoped[trial] < max(0.8 * least, self.capacity)
        return trial if is_worth_it and len(self.outcomes) < _MOST_MISSES else None

    def _hoped_bytes(self, trial: Trial, guess: Guess, doubt: float) -> float:
        return guess.argument_bytes + guess.temp_bytes * self._benefit(trial, doubt)

    def _hoped(self, trial: Trial, guess: Guess, doubt: float) -> float:
        """The least time that it may take. A trial unlike all so far may hold a surprise."""
        handicap = _HANDICAP if guess.total_bytes > _TIGHT * self.capacity else 1
        return guess.seconds * handicap * self._benefit(trial, doubt)

    def _benefit(self, trial: Trial, doubt: float) -> float:
        return 1 - doubt * min(self._nearest(trial), _FARTHEST)

    def _nearest(self, trial: Trial) -> float:
        return min((distance(trial, outcome.trial) for outcome in self.outcomes), default=0)


def _log_ratio(found: float, guessed: float) -> float:
    return math.log(found / guessed) if found and guessed else 0.0


# Where the activations do not follow the plan, XLA may do something that the estimate does not.
_DOUBT_IF_CONSTRAINED, _DOUBT = 0.02, 0.3


class Space:
    """`placement` holds the step's arguments, and `axes` names the axes of every mesh."""

    def __init__(
        self,
        step: AnyStep,
        devices: int,
        hardware: Hardware,
        fixed: Mapping[str, Any] | None,
        stop: threading.Event | None,
    ) -> None:
        self._hardware, self._stop = hardware, stop
        named = layouts.named_by(step, hardware, stop)
        self.axes = search_axes(named)
        self.placement = stopping.unless_stopped(
            lambda: _arguments(step, devices, self.axes, hardware), stop
        )
        if not (self.axes.expert in named or layouts.has_experts(self.placement, self.axes)):
            self.axes = self.axes._replace(expert="")
        searched = step.workload.searched if step.workload else ()
        self._is_constrained = bool(step.workload and step.workload.logical_names)
        self._fixed = as_fixed(fixed, self.axes.names, searched)
        options = {name: self._fixed[name] for name in searched if name in self._fixed}
        self._step = step.replace(**options) if options else step
        self._sizes = {name: size for name, size in self._fixed.items() if name not in options}
        self._arithmetic = Arithmetic(hardware)
        self._inferred = analytic_estimate.measured_demands(self.placement, None)
        self._has_run = False
        self._guesses: dict[Trial, Guess] = {}

    @property
    def fixed_devices(self) -> int:
        """What every number of devices must be a multiple of."""
        return math.prod(self._sizes.values())

    def shapes(self, devices: int) -> list[Shape]:
        pinned = dict.fromkeys(self.axes.idle, 1) | self._sizes
        return pinned_shapes(devices, self.axes.names, pinned)

    def chooser(self, devices: int, known: Sequence[TrialResult] = ()) -> Chooser:
        """`known` are the outcomes on other numbers of devices."""
        shapes = self.shapes(devices)

        def all_trials() -> list[Trial]:
            found = layouts.layouts_on(
                shapes, self.placement, self.axes, is_constrained=self._is_constrained
            )
            return trials_of(self._step, list(found), self._fixed)

        trials = stopping.unless_stopped(all_trials, self._stop)
        doubt = _DOUBT_IF_CONSTRAINED if self._is_constrained else _DOUBT
        return Chooser(trials, self.guess, self._hardware.memory_bytes, doubt, known)

    def guess(self, trial: Trial) -> Guess:
        if trial not in self._guesses:
            asked = self._step.demands(trial.variant) or self._inferred
            self._guesses[trial] = self._arithmetic.guess(trial, asked)
        return self._guesses[trial]

    def step_for(self, trial: Trial) -> AnyStep:
        chosen = trial.variant.options
        return (
            self._step
            if chosen.items() <= self._step.options.items()
            else self._step.replace(**chosen)
        )

    def learn(self, chooser: Chooser, trial: Trial, run: DryRun) -> None:
        if not self._has_run and self._step.demands(trial.variant) is None:
            self._inferred = analytic_estimate.measured_demands(self.placement, run)
            self._has_run = True
            self._guesses.clear()
        chooser.outcomes.append(
            TrialResult(trial, self._arithmetic.found(run), run.fits is not False)
        )


def _arguments(step: AnyStep, devices: int, named: SearchAxes, hardware: Hardware) -> Placement:
    """With their roles. A step that is built for each mesh is built for the first that it takes."""
    if not step.varies_with_mesh:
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
