"""Running a function as placed, choosing a reference for it, and comparing the two."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jaxviz._jax_internals.jaxprs import shard_maps
from jaxviz.checks.function import calls, comparison, diagnosis, shard_counts
from jaxviz.checks.function.calls import Call, Trace
from jaxviz.checks.function.comparison import FunctionReport, Mismatch, Rerun, Tolerance, Values
from jaxviz.checks.function.replay import Called, Changes, Replayed, has_half_precision
from jaxviz.checks.replicas import replica_findings
from jaxviz.checks.report import Finding, Report, merged
from jaxviz.placement.reader import inspect

_GIVE_REFERENCE = "pass reference=, a function that computes the same result on one device."
_COMPILER_FIX = (
    "shrink the function to the first operation that differs, then shard its inputs another way "
    "or upgrade JAX."
)
_SHARD_MAP_FIX = (
    "in each shard_map, look for a sum, mean or maximum over a sharded dimension that lacks its "
    "psum, pmean or pmax, and for a mean of means over unequal counts."
)
_SHARD_MAP_CAVEAT = (
    " The reference is fn with whole arrays in each shard_map. If fn is meant to depend on the "
    f"size of a shard, as each shard's own batch statistics do, {_GIVE_REFERENCE}"
)
_REFERENCE_FIX = (
    "shrink both functions to the first operation that differs. In a shard_map, look for a missing "
    "psum or pmean. If both compute the same, shard the inputs another way or upgrade JAX."
)


class _NoReferenceError(ValueError):
    """A function has no meaning on one device."""

    def __init__(self, name: str, cause: Exception | str) -> None:
        first_line = str(cause).strip().partition("\n")[0][:200].rstrip(".")
        self.cause, self.fix = f"{name} cannot run on one device: {first_line}.", _GIVE_REFERENCE
        super().__init__(f"{self.cause}\nFix: {self.fix}")


@dataclass
class _Compared:
    """One comparison. `fix` is for a mismatch that shows no cause, and `caveat` for every one."""

    fix: str = ""
    mismatches: list[Mismatch] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    ratio: float = 0.0
    caveat: str = ""


def check(
    fn: calls.Function,
    args: Sequence[Any],
    out_specs: Any,
    reference: calls.Function | None,
    tolerance: Tolerance,
) -> FunctionReport:
    """`check_function`, for arguments that it has found valid."""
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
            outcome = _compare(call, got, reference, tolerance)
        except _NoReferenceError as error:
            if Report(tuple(replicas)).ok:
                raise
            outcome = _Compared(findings=[diagnosis.partly_checked(error.cause, error.fix)])

    mesh = call.mesh or next(iter(calls.meshes([arguments.arrays, placed])), None)
    sizes = mesh.shape if mesh else {}
    differences = diagnosis.differences(outcome.mismatches, arguments.initial, sizes, outcome.fix)
    findings = [replace(found, fix=found.fix + outcome.caveat) for found in differences]
    findings += [*outcome.findings, *replicas]
    used = inspect([arguments.arrays, placed]).roster
    if len(used) < 2 and reference is None:
        message = "No argument or result is on more than one device, so this proves little."
        findings.append(diagnosis.partly_checked(message, "shard the arguments first."))
    return FunctionReport(
        merged(findings), mismatches=tuple(outcome.mismatches), where=str(used), ratio=outcome.ratio
    )


def _compare(
    call: Call, got: Values, reference: calls.Function | None, tolerance: Tolerance
) -> _Compared:
    """Compare `got`, the values as placed, with `reference` or with the function on one device."""
    if reference is not None:
        return _with_reference(call, got, reference, tolerance)
    if call.trace and shard_maps(call.trace.jaxpr):
        return _with_whole_arrays(call, call.trace, got, tolerance)
    rerun = _on_one_device(call, "fn")
    return _compared(call, got, rerun, [rerun], tolerance, _COMPILER_FIX)


def _on_one_device(call: Call, name: str) -> Rerun:
    try:
        if call.trace and shard_maps(call.trace.jaxpr):
            return Replayed(call, calls.trace_whole(call), Changes())
        if call.trace:
            with contextlib.suppress(Exception):  # An unknown operation may still run when called.
                return Replayed(call, call.trace, Changes())
        return Called(call)
    except Exception as error:
        raise _NoReferenceError(name, error) from error


def _with_own_noise(reference: Rerun, call: Call, changes: Changes) -> Iterator[Rerun]:
    """The function may round more than its reference does, as a psum in bfloat16 would."""
    yield reference
    if call.trace:
        with contextlib.suppress(Exception):  # The reference's noise then has to do.
            yield Replayed(call, call.trace, changes._replace(keeps_shards=True))


def _with_reference(
    call: Call, got: Values, reference: calls.Function, tolerance: Tolerance
) -> _Compared:
    other = replace(call, fn=reference, trace=None)
    with contextlib.suppress(Exception):  # It is then called, which raises a real fault again.
        other = calls.with_trace(other)
    rerun = _on_one_device(other, "reference")
    noise = _with_own_noise(rerun, call, Changes())
    updates = [path for path in got if comparison.is_update(path)]
    skipped = [] if any(map(comparison.is_update, rerun.values)) else updates
    outcome = _compared(call, got, rerun, noise, tolerance, _REFERENCE_FIX, skipped)
    if skipped:
        message = "fn updates these in place and the reference does not, so they were not compared."
        fix = "make the reference update its arguments too."
        outcome.findings.append(diagnosis.partly_checked(message, fix, skipped))
    return outcome


def _with_whole_arrays(call: Call, written: Trace, got: Values, tolerance: Tolerance) -> _Compared:
    """Against the function with a single shard in each `shard_map`, where that has a meaning."""
    changes = Changes(fixed_draws=shard_counts.draws_per_shard(written))
    notes = []
    try:
        whole = calls.trace_whole(call)
        rerun = Replayed(call, whole, changes)
        if changes.fixed_draws:
            got = Replayed(call, written, changes._replace(keeps_shards=True)).values
            notes.append(diagnosis.FIXED_DRAWS)
    except Exception as error:
        raise _NoReferenceError("fn", f"with whole arrays in each shard_map, {error}") from error

    # A result for each device, such as a loss that is not averaged yet, has no whole form.
    apart = [path for path, x in got.items() if rerun.values.get(path, x).shape != x.shape]
    if len(apart) == len(got):
        raise _NoReferenceError("fn", "the shape of its result depends on the number of shards")
    if apart:
        message = "Its shape depends on the number of shards, so it was not compared."
        notes.append(diagnosis.partly_checked(message, _GIVE_REFERENCE, apart))

    def against(rerun: Rerun) -> _Compared:
        is_coarse = has_half_precision(written.jaxpr)
        noise = _with_own_noise(rerun, call, changes) if is_coarse else [rerun]
        return _compared(call, got, rerun, noise, tolerance, _SHARD_MAP_FIX, apart)

    outcome = against(rerun)
    if outcome.mismatches and (divisions := shard_counts.fixed_divisions(written, whole)):
        second = against(Replayed(call, whole, changes._replace(skipped_divisions=divisions)))
        if second.ratio < outcome.ratio:
            outcome = second
            notes += map(diagnosis.device_count, sorted(divisions))
    if outcome.mismatches and (cause := shard_counts.fixed_shards(written, whole)):
        raise _NoReferenceError("fn", f"a shard_map needs all its shards, since {cause}")
    outcome.findings += notes
    outcome.caveat = _SHARD_MAP_CAVEAT
    return outcome


def _compared(
    call: Call,
    got: Values,
    reference: Rerun,
    noise: Iterable[Rerun],
    tolerance: Tolerance,
    fix: str,
    skipped: Iterable[str] = (),
) -> _Compared:
    initial = call.arguments.initial
    # An argument that only one side updates still has its first value on the other.
    untouched = {path: initial[path] for path in got | reference.values if path in initial}
    got, expected = untouched | got, untouched | reference.values
    for path in skipped:
        del got[path]
        expected.pop(path, None)
    findings = list(diagnosis.other_shapes(got, expected))
    got = {p: x for p, x in got.items() if p in expected and x.shape == expected[p].shape}

    is_rough = isinstance(reference, Called) and (reference.fn is call.fn or not call.trace)
    if is_rough and tolerance.rtol is None:
        tolerance = replace(tolerance, rough=True)
        findings.append(diagnosis.NOT_TRACED)
    mismatches, ratio = comparison.compare(got, expected, tolerance, noise)
    if not mismatches and tolerance == Tolerance(None, None):
        findings += diagnosis.blind_spots(got, expected, initial)
    return _Compared(fix, mismatches, findings, ratio)
