"""Comparing a result with its reference, allowing for rounding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxviz.checks.report import Finding

_FIX = (
    "shrink the function to the first operation that differs, then shard its inputs another way "
    "or upgrade JAX. If it computes in a narrower type inside, pass a larger rtol."
)


@dataclass(frozen=True, eq=False)
class Mismatch:
    path: str
    got: np.ndarray
    expected: np.ndarray
    wrong: np.ndarray


def epsilon(dtype: Any) -> float:
    """The rounding step of a type; 0 for an exact one."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0


def widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def typical_size(values: np.ndarray) -> float:
    """The median magnitude, so that one huge element cannot excuse errors in the rest."""
    sizes = np.abs(widened(values))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def where_wrong(got: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """Where they differ. NaNs equal each other, and two exact types must agree exactly."""
    if not epsilon(got.dtype) and not epsilon(expected.dtype):
        return np.asarray(got != expected)
    return np.asarray(~np.isclose(widened(got), widened(expected), rtol, atol, equal_nan=True))


def finding(mismatch: Mismatch, sizes: Mapping[str, int]) -> Finding:
    got, expected, wrong = mismatch.got, mismatch.expected, mismatch.wrong
    first = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    where = (
        f"{wrong.sum():,} of {wrong.size:,} values differ; at {list(first)} it" if first else "It"
    )
    values = (x[first].item() for x in (got, expected))
    mine, right = (f"{x:.7g}" if isinstance(x, float | complex) else x for x in values)
    message = f"{where} is {mine}, and the reference is {right}."
    with np.errstate(all="ignore"):
        ratios = widened(got[wrong]) / widened(expected[wrong])
    tolerance = max(1e-4, 4 * epsilon(got.dtype))
    names: dict[int, list[str]] = {}
    for axis, number in sizes.items():
        names.setdefault(number, []).append(repr(axis))
    causes = {
        number: f"the size of mesh axis {' or '.join(axes)}" for number, axes in names.items()
    }
    causes.setdefault(math.prod(sizes.values()), "the size of the whole mesh")
    for number, cause in causes.items():
        for factor, text, fix in (
            (
                number,
                f"{number}",
                "look for a sum or psum over an axis along which the value is replicated.",
            ),
            (
                1 / number,
                f"1/{number} of",
                "look for a missing psum, or a mean that should be a sum.",
            ),
        ):
            if number > 1 and np.allclose(ratios, factor, rtol=tolerance, atol=0):
                times = text if "/" in text else f"{text} times"
                message += f" Each is {times} the right value, and {number} is {cause}."
                return Finding("result-differs", "error", (mismatch.path,), message, fix)
    return Finding("result-differs", "error", (mismatch.path,), message, _FIX)
