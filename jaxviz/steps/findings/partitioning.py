"""`large-gather` and `repeated-work`: where the partitioner did not split the work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jaxviz.checks.report import Finding, Severity
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import (
    Entries,
    LeafInfo,
    axes_of,
    entry_of,
    format_spec,
    trimmed,
    used_axes,
    ways,
)
from jaxviz.steps.hlo import Evidence
from jaxviz.steps.hlo.collectives import Gather
from jaxviz.steps.records import RunRecord, Value, Work, at_line
from jaxviz.text import count, listed, size

# These thresholds are chosen, so that healthy steps come out ok.
_LARGE_GATHER = 64 * 2**20  # A smaller gather is a warning only if it outweighs all the arguments.
_LARGE_OPERAND = 256 * 2**20  # From here, gathering a matmul's batch in place of its weight warns.
_SMALLEST_RESULT = 32 * 2**20  # A smaller result may be gathered without a finding,
_HARMLESS_SHARE_OF_CAPACITY = 0.01  # and one below this share of memory gets only a note.
_MOST_FINDINGS = 5
# Tensor parallelism repeats a router or a small head on purpose. These are shares of all FLOPs.
_NOTED_SHARE, _WASTEFUL_SHARE = 0.2, 1 / 3
_FEWEST_FLOPS = 10**6  # Repeating fewer is never reported.
_MATMULS = ("dot_general", "conv_general_dilated")
# One change cures the gather and the repeated work of such a scan.
_SCAN_FIX = (
    "scan over a dimension that is not sharded. Split a batch into n microbatches with "
    "x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), so that every device has a part of each. "
    "Shard stacked layers along another dimension than the first."
)


def large_gathers(run: RunRecord, evidence: Evidence) -> Iterator[Finding]:
    """A finding for the largest needless all-gather of each source line."""
    arguments = _ArgumentRoles(run)
    lines = set()
    for gather in sorted(evidence.gathers, key=lambda gather: -gather.collective.bytes):
        collective = gather.collective
        if collective.source in lines or not (verdict := _gather_verdict(run, gather, arguments)):
            continue
        severity, cause, fix = verdict
        message = (
            f"An all-gather over {axes_text(collective.axes)} {at_line(collective)} makes "
            f"{collective.arrays[0]}, {size(collective.bytes)}, on every device. {cause}"
        )
        paths = (gather.origin,) if gather.origin in run.placement else ()
        yield Finding("large-gather", severity, paths, message, fix)
        lines.add(collective.source)
        if len(lines) == _MOST_FINDINGS:
            return


class _ArgumentRoles:
    """Tells a gather of a weight, which is part of FSDP or ZeRO, from one of an activation."""

    def __init__(self, run: RunRecord) -> None:
        placement = run.placement
        roles = list(zip(placement, placement.roles, strict=True))
        inputs = {leaf.info for leaf, role in roles if role == INPUT and leaf.shape}
        self.held = sum(placement.bytes_per_mesh.values())
        self.weights = {leaf.path for leaf, role in roles if role != INPUT}
        self.batch_axes = {axis for info in inputs for axis in axes_of(info.entries[0])}
        self._state = {leaf.info for leaf, role in roles if role != INPUT}

    def is_weight(self, gather: Gather) -> bool:
        """A weight that was merged with another, or dequantised, is known only by its shape."""
        if gather.origin:
            return gather.origin in self.weights
        shape = _sorted_lengths(gather.collective.shape)
        for info in self._state:
            grown = _gathered_shape(info, gather.collective.axes)
            if grown != list(info.shard_shape) and shape in (
                _sorted_lengths(grown),
                _sorted_lengths(grown[1:]),
            ):
                return True
        return False

    def restores_state(self, gather: Gather) -> bool:
        """ZeRO updates a part of a replicated weight on each device, and gathers the parts."""
        axes, shape = set(gather.collective.axes), _sorted_lengths(gather.collective.shape)
        return any(
            axes <= set(info.replica_axes) and _sorted_lengths(info.shard_shape) == shape
            for info in self._state
        )


def _gather_verdict(
    run: RunRecord, gather: Gather, arguments: _ArgumentRoles
) -> tuple[Severity, str, str] | None:
    """How bad it is, its cause and its fix. None for a gather that is part of a strategy."""
    collective, spec = gather.collective, format_spec(gather.spec)
    severity: Severity = (
        "warning" if collective.bytes >= min(_LARGE_GATHER, arguments.held) else "note"
    )
    if gather.is_scanned and gather.spec[0] is not None:
        return severity, "A scan runs over its sharded dimension, one slice at a time.", _SCAN_FIX
    if gather.partner:
        return None if arguments.is_weight(gather) else _operand_verdict(gather, arguments)
    if name := gather.unpartitioned:
        fix = (
            f"if {name} treats each shard on its own, run it as jax.shard_map(f, in_specs={spec}, "
            f"out_specs={spec}); a constraint does not help. If it works across shards, first "
            "shard another dimension."
        )
        return severity, f"XLA gives {name} the whole array.", fix
    if arguments.restores_state(gather):
        return None
    is_of_batch = not arguments.batch_axes.isdisjoint(collective.axes)
    is_needless = gather.is_used or (gather.is_resharded and is_of_batch)
    if is_needless and collective.bytes >= _LARGE_GATHER and not arguments.is_weight(gather):
        fix = (
            "keep it sharded there and on the lines that use it, with jax.lax."
            f"with_sharding_constraint(x, {spec}). To change a spec, move one axis at a time."
        )
        return severity, "What uses it is sharded another way, or not at all.", fix
    large_result = max(_SMALLEST_RESULT, min(_LARGE_GATHER, arguments.held))
    if gather.is_returned and collective.bytes >= large_result:
        capacity = run.hardware.memory_bytes if run.hardware else 0
        is_harmless = collective.bytes < capacity * _HARMLESS_SHARE_OF_CAPACITY
        fix = f"return it sharded, with {spec} in out_specs or in the jit's out_shardings."
        return "note" if is_harmless else "warning", "The step returns it that way.", fix
    return None


def _operand_verdict(gather: Gather, arguments: _ArgumentRoles) -> tuple[Severity, str, str] | None:
    """Sequence and expert parallelism gather activations too, but not to spare a smaller weight."""
    collective = gather.collective
    if collective.bytes < _LARGE_OPERAND or arguments.batch_axes.isdisjoint(collective.axes):
        return None
    if collective.arrays[0].size <= gather.partner:
        return None
    fix = (
        f"keep activations sharded like the batch: add jax.lax.with_sharding_constraint(x, "
        f"{format_spec(gather.spec)}) to the result of {collective.source or 'that line'}."
    )
    return "warning", "It undoes the sharding of the batch, where the weight is smaller.", fix


def _gathered_shape(info: LeafInfo, axes: tuple[str, ...]) -> list[int]:
    sizes = info.holder.sizes if info.holder else {}
    pairs = zip(info.shard_shape, info.entries, strict=True)
    return [n * ways(tuple(set(axes_of(entry)) & set(axes)), sizes) for n, entry in pairs]


def _sorted_lengths(shape: Sequence[int]) -> list[int]:
    """A shape, up to the transposes and unit dimensions that XLA brings in."""
    return sorted(length for length in shape if length > 1)


def repeated_work(run: RunRecord, evidence: Evidence) -> Iterator[Finding]:
    wasted = sum(map(_repeated_flops, run.work))
    if run.flops is None or wasted < max(_FEWEST_FLOPS, run.flops * _NOTED_SHARE):
        return
    by_axes = defaultdict(list)
    for work in run.work:
        if work.repeats > 1:
            by_axes[work.axes].append(work)
    places = max(by_axes.values(), key=lambda places: sum(map(_repeated_flops, places)))
    # The place to mend is the first, and a gradient follows its forward operation.
    most = max(map(_repeated_flops, places))
    worst = next(work for work in places if _repeated_flops(work) >= most / 2)
    others = len({work.source for work in places}) - 1
    more = f" and at {count(others, 'other line')}" if others else ""
    message = (
        f"Along {axes_text(worst.axes)}, devices repeat each other's arithmetic "
        f"{worst.repeats:.3g}x {at_line(worst)}{more}. "
        f"In all, each device does {run.flops / (run.flops - wasted):.3g}x its share of the FLOPs."
    )
    cause, fix = _repetition_cause(run, worst, evidence)
    severity: Severity = "warning" if wasted >= run.flops * _WASTEFUL_SHARE else "note"
    yield Finding("repeated-work", severity, (), f"{message} {cause}".rstrip(), fix)


def _repeated_flops(work: Work) -> float:
    return work.flops * (1 - 1 / work.repeats)


def _repetition_cause(run: RunRecord, work: Work, evidence: Evidence) -> tuple[str, str]:
    axes = work.axes
    for axis in axes:
        if scan := evidence.scanned_axes.get(axis):
            return (
                f"The scan {at_line(scan)} runs over a dimension that {axis!r} shards.",
                _SCAN_FIX,
            )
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


def _shard_the_batch(run: RunRecord, axes: tuple[str, ...]) -> str:
    roles = zip(run.placement, run.placement.roles, strict=True)
    inputs = [leaf for leaf, role in roles if role == INPUT and leaf.shape]
    for leaf in sorted(inputs, key=lambda leaf: -leaf.nbytes):
        first, *rest = leaf.info.entries
        entry = entry_of((*axes_of(first), *axes))
        if leaf.shape[0] % ways(entry, run.mesh.sizes) == 0:
            spec = format_spec(trimmed((entry, *rest)))
            return f"give {leaf.path} the spec {spec}, or shard the weights over {axes_text(axes)}."
    return f"shard the batch or the weights over {axes_text(axes)}, or use fewer devices."


def _result_of(run: RunRecord, work: Work) -> Value | None:
    for value in run.values:
        if value.operation in _MATMULS and value.place() == work.place():
            return value
    return None


def axes_text(axes: Iterable[str]) -> str:
    return listed([repr(axis) for axis in axes], most=6)


def spec_with(value: Value, axes: tuple[str, ...]) -> Entries | None:
    """The value's spec, with `axes` on the first dimension that they divide."""
    sizes = value.info.mesh.sizes if value.info.mesh else {}
    used = used_axes(value.spec)
    free = tuple(axis for axis in axes if axis in sizes and axis not in used)
    if not free or any(":" in axis for axis in used):  # No spec can name a part of an axis.
        return None
    for dimension, length in enumerate(value.shard_shape):
        if length % ways(free, sizes) == 0:
            entries = list(value.spec)
            entries[dimension] = entry_of((*axes_of(entries[dimension]), *free))
            return trimmed(entries)
    return None
