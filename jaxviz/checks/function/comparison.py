"""Comparing results with their reference, allowing for rounding, and saying what differs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.function import calls
from jaxviz.checks.function.calls import Call, Trace, Values
from jaxviz.checks.function.replay import Changes, Replay, Scaling, shard_maps
from jaxviz.checks.function.rounding import Noise, epsilon, noise_of
from jaxviz.checks.report import Finding
from jaxviz.hardware import machine
from jaxviz.placement import trees


class Replayed:
    """Runs a function's jaxpr, so the function itself never meets another mesh.

    `values` has the results without noise.
    """

    def __init__(self, call: Call, trace: Trace, changes: Changes) -> None:
        place, devices = call.device, []
        if changes.keeps_shards and (maps := shard_maps(trace.jaxpr)):
            devices = jax.local_devices(backend=place.platform)[: maps[0].params["mesh"].size]
            place = NamedSharding(Mesh(devices, ("all",)), PartitionSpec())

        def replay(consts: list[Any], arrays: list[Any], noise: Noise) -> list[Any]:
            return Replay(devices, noise, changes).run(trace.jaxpr, *arrays, consts=consts)

        self._trace, self._compiled = trace, jax.jit(replay)
        with machine.under_mesh(None):
            inputs = (trace.jaxpr.consts, list(call.arguments.arrays.values()))
            # Through the host, or each array would keep its mesh in its type.
            self._inputs = jax.device_put(jax.device_get(inputs), place)
        self.values = self.noisy(0)

    def noisy(self, run: int) -> Values:
        """The results with other rounding. Runs count from 1."""
        with machine.under_mesh(None):
            results = self._compiled(*self._inputs, noise_of(run))
        by_path = dict(zip(self._trace.paths, results, strict=True))
        return calls.to_host(by_path | self._trace.constants)


class Called:
    """Calls a function that cannot be traced, under a mesh of one device with the same axis names.

    Bare specs keep their meaning there, while JAX refuses any use of a larger mesh. So a run
    that succeeds cannot have been the sharded run over again.
    """

    def __init__(self, call: Call) -> None:
        self.fn, self._arguments, mesh = call.fn, call.arguments, call.mesh
        names, types = (mesh.axis_names, mesh.axis_types) if mesh else (("one",), None)
        self._mesh = Mesh(np.full((1,) * len(names), call.device), names, axis_types=types)
        self.values = self.noisy(0)

    def noisy(self, run: int) -> Values:
        """Only the inputs can be reached here, so each moves by about one rounding step."""
        generator = np.random.default_rng(run) if run else None
        with machine.under_mesh(None):
            arrays = jax.tree.map(lambda x: self._moved(x, generator), self._arguments.arrays)
        with machine.under_mesh(self._mesh):
            values = calls.by_path(*self._arguments.pass_to(self.fn, arrays))
        for path, value in values.items():
            if isinstance(value, jax.Array) and len(value.devices()) > 1:
                raise ValueError(f"{path} is on several devices")
        return calls.to_host(values)

    def _moved(self, array: Any, generator: np.random.Generator | None) -> Any:
        is_on_mesh = [mesh.axis_names for mesh in calls.meshes(array)] == [self._mesh.axis_names]
        spec = trees.plain_entries(array.sharding.spec) if is_on_mesh else ()
        if generator and (step := epsilon(array.dtype)):
            factors = 1 + step * generator.choice([-1, 1], array.shape)
            array = (np.asarray(array) * factors).astype(array.dtype)
        return calls.copy(jax.device_put(array, NamedSharding(self._mesh, PartitionSpec(*spec))))


Rerun = Replayed | Called


# A difference may be this many times the most that noise moved the value.
_MARGIN = 2
_MOST_PAIRS = 12
# More noise will not explain a difference this many times too large, after this many pairs.
_HOPELESS, _LEAST_PAIRS = 100, 3
# Where noise makes many values jump, it may have missed this share as many others.
_STRAGGLERS = 0.01
# The tolerance when noise is not measured: 7e-5 for float32, and 5% for bfloat16.
_TOLERANCE_POWER = 0.6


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


# A difference that is excused, yet this large beside the value or its update, could be a fault.
_LARGE_SHARE = 0.1
_SAMPLE = 256


def partly_checked(message: str, fix: str, paths: Sequence[str] = ()) -> Finding:
    """A note on what the check could not cover."""
    return Finding("partly-checked", "note", tuple(paths), message, fix)


NOT_TRACED = partly_checked(
    "fn could not be traced, so its rounding noise was only estimated, by moving its inputs. "
    "Differences under 7e-5 pass in float32, and under 5% in bfloat16. What it updates outside "
    "its arguments was not compared.",
    "pass all its state as arguments and check the part that jax.jit accepts, or give rtol and "
    "atol.",
)
FIXED_DRAWS = partly_checked(
    "A shard_map draws random numbers, which depend on the number of shards. So every draw was "
    "held fixed on both sides, and the use of keys was not checked.",
    "none is needed. Make sure that shards fold jax.lax.axis_index into their key.",
)


def device_count(division: Scaling) -> Finding:
    """A note that a constant was read as the number of shards."""
    return partly_checked(
        f"{division.source} divides by {division.divisor:g}. That was taken to be the number of "
        "shards, so one device divided by 1. If it is not, the result is that many times off.",
        "use jax.lax.pmean or jax.lax.axis_size there.",
    )


def other_shapes(got: Values, expected: Values) -> Iterator[Finding]:
    """An error for each leaf that is missing on one side, or has another shape there."""
    fix = "make out_specs, or the reference, describe the same result."
    for path in got | expected:
        placed, reference = (
            f"shape {side[path].shape}" if path in side else "absent" for side in (got, expected)
        )
        if placed != reference:
            message = f"It is {placed} as placed, but {reference} in the reference."
            yield Finding("result-differs", "error", (path,), message, fix)


def differences(
    mismatches: Sequence[Mismatch], initial: Values, sizes: Mapping[str, int], usual_fix: str
) -> Iterator[Finding]:
    """One error for each cause, which gives the numbers of its first leaf."""
    by_cause = defaultdict(list)
    for mismatch in mismatches:
        by_cause[_cause(mismatch, initial, sizes) or ("", usual_fix)].append(mismatch)
    for (cause, fix), group in by_cause.items():
        message = f"{_first_difference(group[0])} {cause}".rstrip()
        if len(group) > 1:
            message = f"{group[0].path}: {message}"
        yield Finding("result-differs", "error", tuple(m.path for m in group), message, fix)


def _first_difference(mismatch: Mismatch) -> str:
    wrong = mismatch.wrong
    first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    subject = "It"
    if first:
        subject = f"{wrong.sum():,} of {wrong.size:,} values differ; at {list(first)} it"
    values = (side[first].item() for side in (mismatch.got, mismatch.expected))
    got, expected = (f"{x:.7g}" if isinstance(x, float | complex) else x for x in values)
    return f"{subject} is {got}, and the reference is {expected}."


def _cause(mismatch: Mismatch, initial: Values, sizes: Mapping[str, int]) -> tuple[str, str] | None:
    """A constant factor between the two sides, or between their updates, and its usual fix."""
    wrong = mismatch.wrong
    got, expected = widened(mismatch.got[wrong]), widened(mismatch.expected[wrong])
    views = [("Each is {} the right value", got, expected)]
    if (start := _start(mismatch.expected, initial)) is not None:
        start = widened(start[wrong])
        views.append(("Each moved {} as far as it should", got - start, expected - start))
    # Gradients in half precision are a few percent off, but a lone value must match closely.
    tolerance = 0.05 if wrong.sum() > 3 else max(1e-4, 4 * epsilon(mismatch.got.dtype))
    for sentence, mine, right in views:
        for factor, times, reason, fix in _factors(sizes):
            if np.mean(np.isclose(mine, factor * right, rtol=tolerance, atol=0)) >= 0.8:
                return f"{sentence.format(times)}{reason}.", fix
    return None


def _factors(sizes: Mapping[str, int]) -> Iterator[tuple[float, str, str, str]]:
    axes = defaultdict(list)
    for axis, size in sizes.items():
        axes[size].append(repr(axis))
    owners = {size: f"mesh axis {' or '.join(names)}" for size, names in axes.items()}
    owners.setdefault(math.prod(sizes.values()), "the whole mesh")
    owners.pop(1, None)
    too_large = (
        "look for a psum that should be a pmean, or for a sum or psum over an axis along which "
        "the value is replicated. With check_vma on, jax.grad inside shard_map already sums the "
        "gradient of a replicated argument."
    )
    too_small = "look for a missing psum, or a mean that should be a sum."
    for size, owner in owners.items():
        reason = f", and {size} is the size of {owner}"
        yield size, f"{size} times", reason, too_large
        yield 1 / size, f"1/{size} of", reason, too_small
    yield -1, "-1 times", "", "look for a wrong sign."


def _start(values: np.ndarray, initial: Values) -> np.ndarray | None:
    """The argument of which `values` is an update: the nearest, if it is nearer than zero is."""
    if not epsilon(values.dtype):
        return None
    sample = values.flat[:_SAMPLE]
    nearest, least = None, np.abs(widened(sample)).sum() / 2
    for argument in initial.values():
        if (argument.shape, argument.dtype) == (values.shape, values.dtype):
            gap = distance(sample, argument.flat[:_SAMPLE]).sum()
            if gap < least:
                nearest, least = argument, gap
    return nearest


def blind_spots(agreeing: Values, expected: Values, initial: Values) -> Iterator[Finding]:
    """Notes on the leaves that pass, but where a fault would pass too."""
    noisy, undefined = {}, []
    for path, values in agreeing.items():
        if values.size and np.all(values != values):
            undefined.append(path)
        elif (share := _excused_share(values, expected[path], initial)) > _LARGE_SHARE:
            noisy[path] = share
    if noisy:
        yield partly_checked(
            f"These differ by up to {min(max(noisy.values()), 1):.0%} of their value or update, "
            "but rounding alone moves them as far, so a fault could hide here. Usual causes are "
            "half precision, and a zero gradient whose rounding Adam scales up to a full step.",
            "check the gradients themselves, in float32.",
            list(noisy),
        )
    if undefined:
        message = "Every value is NaN on both sides, so their agreement proves nothing."
        yield partly_checked(message, "check with arguments that give finite values.", undefined)


def _excused_share(got: np.ndarray, expected: np.ndarray, initial: Values) -> float:
    """The difference, as a share of the value or of its update."""
    gap = distance(got, expected).sum()
    if not gap or not got.ndim:  # A scalar whose terms cancel is zero on both sides.
        return 0.0
    start = _start(expected, initial)
    change = distance(expected, np.zeros_like(expected) if start is None else start)
    signal = change[np.isfinite(change)].sum()
    return float(gap / signal) if signal else math.inf
