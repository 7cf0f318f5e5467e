"""`check_function`: does a function give the same result sharded as on one device?

`references` runs the check. It runs the function through `calls`, judges the values with
`comparison`, and takes its findings from `diagnosis`. `dataflow` and `averaging` read the jaxpr.
"""

from collections.abc import Callable
from typing import Any

from jaxviz import limits
from jaxviz.checks.axis_types import refusals_explained
from jaxviz.checks.function.comparison import FunctionReport, Tolerance
from jaxviz.checks.replicas import require_values
from jaxviz.checks.report import Report
from jaxviz.placement import trees

__all__ = ["FunctionReport", "check_function"]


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
    On one device, the body of a `shard_map` or `pmap` gets the whole batch, and its axes have
    size 1.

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
    # Imported here, so that a change in JAX's internals cannot break `import jaxviz`.
    with limits.needing_internals("jv.check_function"):
        from jaxviz.checks.function.references import check

    with refusals_explained(args):
        return check(fn, args, out_specs, reference, Tolerance(rtol, atol))
