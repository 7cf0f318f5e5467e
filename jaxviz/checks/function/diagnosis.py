"""The findings of `check_function`: why results differ, and what their agreement leaves open."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxviz.checks.function.comparison import Mismatch, Values, distance, epsilon, widened
from jaxviz.checks.function.shard_counts import Scaling
from jaxviz.checks.report import Finding

# A difference that is excused, yet this large beside the value or its update, could be a fault.
_LARGE_SHARE = 0.1
# This many values tell which argument a result is an update of.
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
