"""Which trial to compile next. Each dry run corrects the guesses for the trials like it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxviz.search.arithmetic import Guess
from jaxviz.search.results import Shape
from jaxviz.search.trials import Trial, distance

# Trials are guessed at a share of capacity: less of it after each miss, and more once one fits.
_SHARE_AFTER_A_MISS, _SHARE_AFTER_A_FIT = 0.92, 1.05
_SHARE_TO_BE_SURE = 0.8
_MISSES_BEFORE_THE_SMALLEST = 4
_FARTHEST = 2.0


class Outcome(NamedTuple):
    """What a dry run found, in the terms of a guess."""

    trial: Trial
    found: Guess
    fits: bool


class Chooser:
    """`doubt` is the share by which a guess of time may be too high, for each unit of distance.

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
        """The trial that promises most, or None if none could beat what has been compiled."""
        guesses = {trial: self.corrected(trial) for trial in self.untried}
        if times := [outcome.found.seconds for outcome in self.outcomes if outcome.fits]:
            trial = self._fastest(guesses, _SHARE_AFTER_A_FIT)
            if trial and self._hoped(trial, guesses[trial]) >= min(times):
                trial = None
        else:
            trial = None
            if len(self.outcomes) < _MISSES_BEFORE_THE_SMALLEST:
                trial = self._fastest(guesses, _SHARE_AFTER_A_MISS ** len(self.outcomes))
            trial = trial or self._smaller(guesses)
        if trial:
            self.untried.remove(trial)
        return trial

    def take_if_it_fits(self) -> Trial | None:
        """The fastest trial with room to spare, or else the smallest if that may fit."""
        guesses = {trial: self.corrected(trial) for trial in self.untried}
        trial = self._fastest(guesses, _SHARE_TO_BE_SURE)
        if trial is None and self._fastest(guesses, 1):
            trial = min(guesses, key=lambda trial: guesses[trial].total_bytes)
        if trial:
            self.untried.remove(trial)
        return trial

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

    def _fastest(self, guesses: dict[Trial, Guess], share: float) -> Trial | None:
        fitting = [
            trial
            for trial, guess in guesses.items()
            if guess.total_bytes <= share * self.capacity and guess.argument_bytes <= self.capacity
        ]

        def cost(trial: Trial) -> tuple[float, float]:
            return self._hoped(trial, guesses[trial]), guesses[trial].total_bytes

        return min(fitting, key=cost, default=None)

    def _smaller(self, guesses: dict[Trial, Guess]) -> Trial | None:
        """The trial with the least memory, if it would come closer than any so far."""
        trial = min(guesses, key=lambda trial: guesses[trial].total_bytes, default=None)
        if trial is None or not self.outcomes:
            return trial
        least = min(outcome.found.total_bytes for outcome in self.outcomes)
        is_worth_it = guesses[trial].total_bytes < max(0.9 * least, self.capacity)
        return trial if is_worth_it and len(self.outcomes) <= _MISSES_BEFORE_THE_SMALLEST else None

    def _hoped(self, trial: Trial, guess: Guess) -> float:
        """The least time that it may take. A trial unlike all so far may hold a surprise."""
        nearest = min((distance(trial, outcome.trial) for outcome in self.outcomes), default=0)
        return guess.seconds * (1 - self.doubt * min(nearest, _FARTHEST))


def _log_ratio(found: float, guessed: float) -> float:
    return math.log(found / guessed) if found and guessed else 0.0
