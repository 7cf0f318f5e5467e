"""The check itself: run as placed, choose what to compare with, and report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxviz.checks.function import calls, references, wording
from jaxviz.checks.function.comparison import Mismatch, Tolerance
from jaxviz.checks.replicas import replica_findings
from jaxviz.checks.report import Report, merged
from jaxviz.checks.values import require_values
from jaxviz.placement import trees
from jaxviz.placement.reader import inspect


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


def check_function(
    fn: Callable[..., Any],
    *args: Any,
    out_specs: Any = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run `fn(*args)` as placed and on one device, and compare what it returns and updates.

    A difference passes if rounding can explain it, which is measured by running again with noise.
    On one device, the body of a `shard_map` gets whole arrays and its axes have size 1.

    Args:
        fn: The function, jitted or not. It gets copies, so it may donate or update its arguments.
        *args: Its arguments, sharded as in the real job. They must fit on one device.
        out_specs: Shards the result, as `out_shardings` would.
        reference: A function of the same arguments to compare with, in place of `fn` itself.
        rtol: A relative tolerance. Together with `atol`, it replaces the measured noise.
        atol: An absolute tolerance.

    Returns:
        A `Report`. Its notes say what could not be checked, and `figure()` draws a difference.

    Raises:
        ValueError: If `fn` has no meaning on one device, and there is no `reference`.

    Example:
        >>> x = jv.Plan({"data": 8}, {"*": P("data")}).place(jnp.arange(16.0))
        >>> def mean_with(collective):
        ...     body = lambda shard: collective(shard.mean(), "data")
        ...     return jax.shard_map(body, in_specs=P("data"), out_specs=P())
        >>> jv.check_function(mean_with(jax.lax.pmean), x).ok
        True
        >>> print(jv.check_function(mean_with(jax.lax.psum), x).findings[0].message)
        It is 60, and the reference is 7.5. Each is 8 times the right value, ...
    """
    require_values(args, "check_function")
    trees.shallow_flatten(out_specs)
    if not callable(fn) or not (reference is None or callable(reference)):
        raise TypeError("fn and reference must be functions of the same arguments.")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"{name} must be 0 or more, not {tolerance}.")
    if not all(getattr(x.value, "is_fully_addressable", True) for x in trees.flatten(args)[0]):
        raise ValueError(
            "An argument spans processes. Run the check in one process, on its devices."
        )
    arguments = calls.Arguments(args)

    # GPUs round matmul inputs to fewer bits by default, which would pass for a difference.
    with jax.default_matmul_precision("highest"):
        call = calls.prepare(fn, arguments, out_specs)
        placed = calls.as_placed(call, out_specs)
        if not placed:
            raise ValueError(
                "fn returned no array and updated none, so there is nothing to compare. "
                "Return its results."
            )
        replicas = replica_findings(placed)
        try:
            got = calls.to_host(placed)
            outcome = references.compare(call, got, reference, Tolerance(rtol, atol))
        except references.NoReferenceError as error:
            if Report(tuple(replicas)).ok:
                raise
            outcome = references.Outcome(findings=[wording.partly_checked(error.cause, error.fix)])

    mesh = call.mesh or next(iter(calls.meshes([arguments.arrays, placed])), None)
    sizes = mesh.shape if mesh else {}
    differences = wording.differences(outcome.mismatches, arguments.initial, sizes, outcome.fix)
    findings = [replace(found, fix=found.fix + outcome.caveat) for found in differences]
    findings += [*outcome.findings, *replicas]
    used = inspect([arguments.arrays, placed]).roster
    if len(used) < 2 and reference is None:
        message = "No argument or result is on more than one device, so this proves little."
        findings.append(wording.partly_checked(message, "shard the arguments first."))
    return FunctionReport(
        merged(findings), mismatches=tuple(outcome.mismatches), where=str(used), ratio=outcome.ratio
    )
