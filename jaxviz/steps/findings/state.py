"""`sharding-drifts` and `donation-unused`: a result that is unlike the argument it replaces."""

from collections.abc import Iterator

from jaxviz.checks.report import Finding, Severity
from jaxviz.placement.records import Leaf
from jaxviz.placement.specs import LeafInfo, format_spec, splitting_axes, trimmed
from jaxviz.steps.dump import DumpContext
from jaxviz.steps.findings.evidence import Evidence, Result, at
from jaxviz.steps.records import Where

_NOTICEABLE = 2**20


def drifts(context: DumpContext, evidence: Evidence) -> Iterator[Finding]:
    for path, after in context.successors.items():
        before = context.placement[path]
        if _has_drifted(before.info, after.info):
            spec = format_spec(trimmed(before.info.entries))
            message = (
                f"It goes in as {before.info.place_text}. Its next value, made "
                f"{at(_maker(after, evidence))}, comes back {_placed(after.info)}. The next call "
                "compiles the step again, or with in_shardings is refused."
            )
            fix = (
                f"ask for {spec} for that result, in out_specs or in the jit's out_shardings. "
                f"Or place the argument {_placed(after.info)} from the start."
            )
            yield Finding("sharding-drifts", "warning", (path,), message, fix)


def _placed(info: LeafInfo) -> str:
    """Where a dump does not have a result's spec, its note says what is known."""
    return info.note if info.spec is None else f"as {info.place_text}"


def _has_drifted(before: LeafInfo, after: LeafInfo) -> bool:
    return after.spec is None or _splits(before) != _splits(after) or before.memory != after.memory


def _splits(info: LeafInfo) -> list[list[str]]:
    return splitting_axes(info.entries, info.mesh.sizes if info.mesh else {})


def _maker(successor: Leaf, evidence: Evidence) -> Where:
    """An update that is more than arithmetic on each element is known only by its type."""
    if updates := evidence.updates.get(successor.path):
        return updates[0].where
    for result in evidence.results:
        if (result.array.shape, result.array.jax_dtype) == (successor.shard_shape, successor.dtype):
            return result.where
    return Where()


def unused_donations(context: DumpContext, evidence: Evidence) -> Iterator[Finding]:
    for path in evidence.unreused:
        before, after = context.placement[path], context.successors.get(path)
        dtype = before.dtype
        severity: Severity = "warning" if before.shard_bytes >= _NOTICEABLE else "note"
        if after is not None and after.dtype != dtype:
            severity = "warning"  # The next call compiles again, however small the array is.
            cause, fix = _dtype_changes(dtype, after.dtype, _maker(after, evidence))
        elif after is not None and _has_drifted(before.info, after.info):
            where = _maker(after, evidence)
            cause = f"its next value, made {at(where)}, comes back {_placed(after.info)}"
            fix = "return it placed as it went in, as the sharding-drifts finding says."
        elif after is not None:
            continue  # Its next value took the place of another donated argument.
        elif update := _recast(before, evidence):
            cause, fix = _dtype_changes(dtype, update.array.jax_dtype, update.where)
        else:
            severity, cause = "note", "no result of its shape and dtype is left to take its place"
            fix = "do not donate it, or return its next value. The call deletes it all the same."
        message = f"It is donated, but its memory is not reused: {cause}."
        yield Finding("donation-unused", severity, (path,), message, fix)


def _dtype_changes(before: str, after: str, where: Where) -> tuple[str, str]:
    cause = f"it goes in as {before}, and its next value, made {at(where)}, is {after}"
    return cause, f"cast that value back with .astype({before!r}), or keep the argument in {after}."


def _recast(argument: Leaf, evidence: Evidence) -> Result | None:
    """An update of the argument that has its shape and another dtype."""
    for result in evidence.updates.get(argument.path, ()):
        is_recast = result.array.jax_dtype != argument.dtype
        if is_recast and not result.is_aliased and result.array.shape == argument.shard_shape:
            return result
    return None
