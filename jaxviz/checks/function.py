"""`check_function`: does a function give the same result sharded as on one device?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxviz.checks import comparison, reruns
from jaxviz.checks.comparison import Mismatch, epsilon, widened
from jaxviz.checks.replicas import check_replicas
from jaxviz.checks.report import Finding, Report, merged
from jaxviz.checks.values import on_host, require_values
from jaxviz.placement import trees
from jaxviz.placement.reader import inspect

# Sums in another order lose more than one rounding step: 7e-5 for float32, 5% for bfloat16.
_TOLERANCE_POWER = 0.6
_NOISE_RUNS, _NOISE_MARGIN = 3, 16


@dataclass(frozen=True, repr=False, kw_only=True)
class FunctionReport(Report):
    mismatches: tuple[Mismatch, ...]
    where: str


def check_function(
    fn: Callable[..., Any],
    *args: Any,
    out_specs: Any = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run `fn(*args)` as placed and on one device, and compare the results.

    `out_specs` shards the result, as `out_shardings` would. If `fn` names its own mesh, give
    `reference`, a function of the same arguments that needs one device. Both get copies.
    """
    require_values(args, "check_function")
    if not callable(fn) or not (reference is None or callable(reference)):
        raise TypeError("fn and reference must be functions of the same arguments.")
    arguments = reruns.Arguments(args)
    if not all(getattr(array, "is_fully_addressable", True) for array in arguments.arrays):
        raise ValueError(
            "An argument spans processes. Run the check in one process, on its devices."
        )
    ambient = jax.sharding.get_mesh()
    mesh = reruns.named_mesh([out_specs, arguments.arrays]) if ambient.empty else ambient
    one_device = reruns.OneDevice(
        reference or fn, arguments, mesh, jit=reference is None and out_specs is not None
    )

    # GPUs round matmul inputs to fewer bits by default, which would pass for a difference.
    with jax.default_matmul_precision("highest"):
        result = reruns.as_placed(fn, arguments, mesh, out_specs)
        try:
            expected = _values(one_device.run())
        except Exception as error:
            raise ValueError(
                f"{'reference' if reference else 'fn'} cannot run on one device: "
                f"{str(error).partition(chr(10))[0][:200]}\nIf it names its own mesh, as shard_map "
                "can, pass reference=, a function that computes the same result without that mesh."
            ) from error
        got = _values(result)
        findings = _shape_findings(got, expected)
        comparable = {
            p: x for p, x in got.items() if p in expected and x.shape == expected[p].shape
        }
        mismatches = _mismatches(comparable, expected, one_device, arguments.arrays, rtol, atol)

    used = inspect([arguments.arrays, result]).roster
    mesh = mesh or reruns.named_mesh([item.value for item in trees.flatten(result)[0]])
    findings += [comparison.finding(found, mesh.shape if mesh else {}) for found in mismatches]
    findings += check_replicas(_named(result)).findings
    if len(used) < 2 and reference is None:
        message = "No argument or result is on more than one device, so this proves little."
        findings.append(
            Finding("partly-checked", "note", (), message, "shard the arguments first.")
        )
    return FunctionReport(merged(findings), mismatches=tuple(mismatches), where=str(used))


def _named(result: Any) -> dict[str, Any]:
    items, _ = trees.flatten({"result": result})
    return {item.path: item.value for item in items}


def _values(result: Any) -> dict[str, np.ndarray]:
    numeric = jax.Array | np.ndarray | np.generic | int | float | complex
    return {path: on_host(x) for path, x in _named(result).items() if isinstance(x, numeric)}


def _shape_findings(got: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> list[Finding]:
    if not got:
        raise ValueError(
            "fn returned no array, so there is nothing to compare. Return its results."
        )
    fix = "make out_specs, or the reference, describe the same result."
    findings = []
    for path in {**got, **expected}:
        shapes = [
            f"shape {side[path].shape}" if path in side else "absent" for side in (got, expected)
        ]
        if shapes[0] != shapes[1]:
            message = f"It is {shapes[0]} as placed, but {shapes[1]} in the reference."
            findings.append(Finding("result-differs", "error", (path,), message, fix))
    return findings


def _mismatches(
    got: dict[str, np.ndarray],
    expected: dict[str, np.ndarray],
    one_device: reruns.OneDevice,
    inputs: list[Any],
    rtol: float | None,
    atol: float | None,
) -> list[Mismatch]:
    floats = [array for array in inputs if epsilon(array.dtype)]
    coarsest_input = max((epsilon(array.dtype) for array in floats), default=0.0)

    @cache
    def jittered() -> tuple[list[dict[str, np.ndarray]], float]:
        random = np.random.default_rng(0)
        runs = [_values(one_device.run(random)) for _ in range(_NOISE_RUNS)]
        return runs, max(comparison.typical_size(on_host(array)) for array in floats)

    def noise(path: str, step: float) -> float:
        """How far rounding alone moves a result whose terms cancel. A jump is not rounding."""
        runs, input_size = jittered()
        with np.errstate(all="ignore"):
            moves = np.abs([widened(run[path]) - widened(expected[path]) for run in runs])
        largest = float(moves[np.isfinite(moves)].max(initial=0))
        return min(_NOISE_MARGIN * largest, step**0.5 * input_size)

    mismatches = []
    for path, values in got.items():
        step = max(coarsest_input, epsilon(values.dtype), epsilon(expected[path].dtype))
        relative = step**_TOLERANCE_POWER if rtol is None else rtol
        absolute = relative * comparison.typical_size(expected[path]) if atol is None else atol
        wrong = comparison.where_wrong(values, expected[path], relative, absolute)
        if wrong.any() and floats and atol is None and rtol is None:
            absolute += noise(path, step)
            wrong = comparison.where_wrong(values, expected[path], relative, absolute)
        if wrong.any():
            mismatches.append(Mismatch(path, values, expected[path], wrong))
    return mismatches
