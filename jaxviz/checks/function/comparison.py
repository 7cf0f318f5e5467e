"""Comparing results with their reference, allowing for the rounding that reruns show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jaxviz.checks.report import Report

Values = dict[str, np.ndarray]  # By path.

# These are chosen, so that the tests' table of train steps has no false alarm and no miss.
# A difference may be this many times the most that noise moved the value.
_MARGIN = 2
# Noisy runs come in pairs. A check gives up after this many.
_MOST_PAIRS = 12
# More noise will not explain a difference this many times too large, after this many pairs.
_HOPELESS, _LEAST_PAIRS = 100, 3
# Where noise makes many values jump, it may have missed this share as many others.
_STRAGGLERS = 0.01
# The tolerance when noise is not measured: 7e-5 for float32, and 5% for bfloat16.
_TOLERANCE_POWER = 0.6


class Rerun(Protocol):
    """A run of a function that can be repeated with other rounding."""

    values: Values

    def noisy(self, run: int) -> Values:
        """The results with other rounding. Runs count from 1."""


@dataclass(frozen=True, eq=False)
class Mismatch:
    """A leaf that differs from its reference by more than rounding.

    Attributes:
        path: The leaf, under `result`, or under `args` if it was updated in place.
        got: Its values as placed.
        expected: Its values in the reference.
        wrong: True where the two differ too much.
    """

    path: str
    got: np.ndarray
    expected: np.ndarray
    wrong: np.ndarray


@dataclass(frozen=True, repr=False, kw_only=True)
class FunctionReport(Report):
    """What `check_function` found.

    Attributes:
        mismatches: The leaves that differ, with their values on both sides.
        where: The devices that the function ran on.
        ratio: The largest difference, as a multiple of what was allowed. Above 1 is a mismatch.
    """

    mismatches: tuple[Mismatch, ...]
    where: str
    ratio: float


def is_update(path: str) -> bool:
    """Whether a path names an argument that was updated in place, and not a result."""
    return path.startswith("args")


def epsilon(dtype: Any) -> float:
    """The rounding step of a type; 0 for an exact one."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def widened(values: np.ndarray) -> np.ndarray:
    """The values in a type whose own rounding does not matter."""
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _typical_size(values: np.ndarray) -> float:
    """The median magnitude, so that one huge element cannot excuse errors in the rest."""
    sizes = np.abs(widened(values))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How far apart values are. NaN equals NaN, and is infinitely far from all else."""
    with np.errstate(all="ignore"):
        same = (one == other) | ((one != one) & (other != other))
        gaps = np.nan_to_num(np.abs(widened(one) - widened(other)), nan=np.inf, posinf=np.inf)
    if not epsilon(one.dtype) and not epsilon(other.dtype):
        gaps = np.maximum(gaps, 1)  # Large integers that differ can be the same float.
    return np.where(same, 0, gaps)


def log_distance(one: np.ndarray, other: np.ndarray) -> float:
    """How far apart two leaves are, on a scale where a tiny update counts like a large one."""
    rounding = epsilon(one.dtype) * np.nan_to_num(np.abs(widened(one)), posinf=0).sum()
    total = np.nan_to_num(distance(one, other), posinf=1).sum() + rounding
    return float(np.log(max(total, np.finfo(np.float64).tiny)))


@dataclass(frozen=True)
class Tolerance:
    """What the caller allows. `rough` says that no rerun can measure noise well."""

    rtol: float | None
    atol: float | None
    rough: bool = False


class _Leaf:
    """The values of a leaf that are further from the reference than the fixed tolerance."""

    def __init__(self, got: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> None:
        step = max(epsilon(got.dtype), epsilon(expected.dtype))
        usual = step**_TOLERANCE_POWER
        rtol, atol = tolerance.rtol, tolerance.atol
        # A small rtol asks for strictness. A large one must not fail what the default passes.
        self.is_strict = rtol is not None and (atol is not None or rtol < usual)
        if rtol is None and (tolerance.rough or atol is not None):
            rtol = usual
        if atol is None:
            atol = 0 if rtol is None else rtol * _typical_size(expected)
        sizes = np.nan_to_num(np.abs(widened(expected)), posinf=0)
        self._allowed = atol + (step if rtol is None else rtol) * sizes if step else 0
        self._gaps = distance(got, expected)
        self.excess = np.maximum(self._gaps - self._allowed, 0)
        self._noise = np.zeros(got.shape)
        self.wrong = self.excess > 0

    def ratio(self, among: np.ndarray) -> float:
        """The largest of these differences, as a multiple of what is allowed."""
        with np.errstate(all="ignore"):
            ratios = np.asarray(self._gaps / (self._allowed + self._noise))
        return float(np.nanmax(ratios[among], initial=0))

    def allow(self, moves: np.ndarray) -> None:
        """Take one noisy run into account. An overflow in it excuses only an overflow."""
        alike = np.isinf(moves) == np.isinf(self.excess)
        self._noise = np.maximum(self._noise, np.where(alike, _MARGIN * moves, 0))
        self.wrong = self.excess > self._noise

    @property
    def is_explained(self) -> bool:
        """Whether noise covers all values, but for a few that jump as many others were seen to."""
        left = np.sort(self.excess[self.wrong])[::-1]
        if not left.size or left.size > _STRAGGLERS * self.wrong.size:
            return not left.size
        as_noisy = self._noise.size - np.searchsorted(np.sort(self._noise, axis=None), left)
        return bool(np.all(np.arange(1, left.size + 1) <= _STRAGGLERS * as_noisy))

    @property
    def is_hopeless(self) -> bool:
        """Whether most of what differs is far beyond noise."""
        return 2 * np.sum(self.excess > _HOPELESS * self._noise) > np.sum(self.excess > 0)


def compare(
    got: Values, expected: Values, tolerance: Tolerance, reruns: Iterable[Rerun]
) -> tuple[list[Mismatch], float]:
    """The leaves that differ by more than the noise of `reruns`, and the largest ratio to it.

    A rerun costs a compilation, so each is taken only if differences remain.
    """
    leaves = {path: _Leaf(values, expected[path], tolerance) for path, values in got.items()}
    differing = [path for path, leaf in leaves.items() if leaf.wrong.any()]
    suspects = [path for path in differing if not leaves[path].is_strict]
    remaining = iter(reruns)
    while suspects and (rerun := next(remaining, None)):
        suspects = _unexplained(suspects, leaves, rerun)
    wrong = [path for path in differing if leaves[path].is_strict or path in suspects]
    ratios = [leaf.ratio(~leaf.wrong | (path in wrong)) for path, leaf in leaves.items()]
    mismatches = [Mismatch(path, got[path], expected[path], leaves[path].wrong) for path in wrong]
    return mismatches, max(ratios, default=0.0)


def _unexplained(paths: Sequence[str], leaves: dict[str, _Leaf], rerun: Rerun) -> list[str]:
    suspects = list(paths)
    for pair in range(1, _MOST_PAIRS + 1):
        for run in (2 * pair - 1, 2 * pair):
            noisy = rerun.noisy(run)
            for path in suspects:
                if path in noisy and noisy[path].shape == leaves[path].wrong.shape:
                    leaves[path].allow(distance(noisy[path], rerun.values[path]))
        suspects = [path for path in suspects if not leaves[path].is_explained]
        is_settled = pair >= _LEAST_PAIRS and all(leaves[path].is_hopeless for path in suspects)
        if is_settled or not suspects:
            break
    return suspects
