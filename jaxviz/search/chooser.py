"""Which trial to compile next. Each dry run corrects the guesses for the trials like it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxviz.placement.shapes import Shape
from jaxviz.search.arithmetic import Guess
from jaxviz.search.trials import Trial, distance

# Trials are guessed at a share of capacity: less of it after each miss, and more once one fits.
_SHARE_AFTER_A_MISS, _SHARE_AFTER_A_FIT = 0.92, 1.05
_SHARE_TO_BE_SURE = 0.8
_MISSES_BEFORE_THE_SMALLEST, _MOST_MISSES = 3, 6  # The rest are kept for more devices.
_ENOUGH_TO_COMPARE = 5
_FARTHEST = 2.0
# A real job needs some memory beside XLA's, so a plan that leaves little must gain more.
_TIGHT, _HANDICAP = 0.94, 1.01


class Outcome(NamedTuple):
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
        known: Sequence[Outcome] = (),
    ) -> None:
        self.untried, self.guess, self.known = list(trials), guess, known
        self.capacity, self.doubt = capacity, doubt
        self.outcomes: list[Outcome] = []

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
        is_predictable = bool(self.outcomes[0].trial.options)  # Only a training step has options.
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
