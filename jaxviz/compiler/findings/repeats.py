"""`repeated-work`: devices that do each other's arithmetic."""

from collections import defaultdict
from collections.abc import Iterator

from jaxviz.checks.report import Finding, Severity
from jaxviz.compiler.evidence import Evidence
from jaxviz.compiler.findings.wording import SCAN_FIX, at, axes_text, spec_with
from jaxviz.compiler.records import Value, Work
from jaxviz.compiler.result import DryRun
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import axes_of, entry_of, format_spec, trimmed, used_axes, ways
from jaxviz.text import count

# Tensor parallelism repeats a router or a small head on purpose. These are shares of all FLOPs.
_NOTED_SHARE, _WASTEFUL_SHARE = 0.2, 1 / 3
_FEWEST_FLOPS = 10**6
_MATMULS = ("dot_general", "conv_general_dilated")


def repeated_work(run: DryRun, evidence: Evidence) -> Iterator[Finding]:
    wasted = sum(map(_waste, run.work))
    if run.flops is None or wasted < max(_FEWEST_FLOPS, run.flops * _NOTED_SHARE):
        return
    by_axes = defaultdict(list)
    for work in run.work:
        if work.repeats > 1:
            by_axes[work.axes].append(work)
    places = max(by_axes.values(), key=lambda places: sum(map(_waste, places)))
    # The place to mend is the first, and a gradient follows its forward operation.
    most = max(map(_waste, places))
    worst = next(work for work in places if _waste(work) >= most / 2)
    others = len({work.source for work in places}) - 1
    more = f" and at {count(others, 'other line')}" if others else ""
    message = (
        f"Along {axes_text(worst.axes)}, devices repeat each other's arithmetic "
        f"{worst.repeats:.3g}x {at(worst)}{more}. "
        f"In all, each device does {run.flops / (run.flops - wasted):.3g}x its share of the FLOPs."
    )
    cause, fix = _cause(run, worst, evidence)
    severity: Severity = "warning" if wasted >= run.flops * _WASTEFUL_SHARE else "note"
    yield Finding("repeated-work", severity, (), f"{message} {cause}".rstrip(), fix)


def _waste(work: Work) -> float:
    return work.flops * (1 - 1 / work.repeats)


def _cause(run: DryRun, work: Work, evidence: Evidence) -> tuple[str, str]:
    axes = work.axes
    for axis in axes:
        if scan := evidence.scanned_axes.get(axis):
            return f"The scan {at(scan)} runs over a dimension that {axis!r} shards.", SCAN_FIX
    used = {axis for leaf in run.placement for axis in used_axes(leaf.info.entries)}
    if used.isdisjoint(axes):
        return "No argument is sharded that way.", _shard_the_batch(run, axes)
    value = _result_of(run, work)
    if value and set(axes) <= set(used_axes(value.spec)):
        return "XLA cannot partition that operation.", (
            "run it under jax.shard_map, with in_specs that split its batch and "
            f"out_specs={format_spec(trimmed(value.spec))}."
        )
    if value is None or (spec := spec_with(value, axes)) is None:
        return "", f"shard one of its operands over {axes_text(axes)}."
    return "", (
        f"shard its result, {value.info.type_text}: add "
        f"jax.lax.with_sharding_constraint(x, {format_spec(spec)}) after {work.source}, "
        "and drop any constraint there that replicates it."
    )


def _shard_the_batch(run: DryRun, axes: tuple[str, ...]) -> str:
    roles = zip(run.placement, run.placement.roles, strict=True)
    inputs = [leaf for leaf, role in roles if role == INPUT and leaf.shape]
    for leaf in sorted(inputs, key=lambda leaf: -leaf.nbytes):
        first, *rest = leaf.info.entries
        entry = entry_of((*axes_of(first), *axes))
        if leaf.shape[0] % ways(entry, run.mesh.sizes) == 0:
            spec = format_spec(trimmed((entry, *rest)))
            return f"give {leaf.path} the spec {spec}, or shard the weights over {axes_text(axes)}."
    return f"shard the batch or the weights over {axes_text(axes)}, or use fewer devices."


def _result_of(run: DryRun, work: Work) -> Value | None:
    for value in run.values:
        if value.operation in _MATMULS and value.place() == work.place():
            return value
    return None
