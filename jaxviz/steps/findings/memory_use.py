"""Findings on a device's memory: what fills it, and donated memory that a result cannot reuse.

Their codes are `over-memory`, `large-constant`, `sharding-drifts` and `donation-unused`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxviz.checks.report import Finding, Severity
from jaxviz.placement.records import Leaf
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import (
    LeafInfo,
    format_spec,
    splitting_axes,
    trimmed,
    type_text,
    used_axes,
)
from jaxviz.planning import assignment
from jaxviz.steps.dump import DumpContext
from jaxviz.steps.findings.partitioning import axes_text, spec_with
from jaxviz.steps.hlo import Donations, Evidence
from jaxviz.steps.hlo.values import StepResult
from jaxviz.steps.records import Buffer, RunRecord, Value, Where, at_line
from jaxviz.text import listed, size

# These thresholds are chosen, so that healthy steps come out ok.
_MOST_NAMED = 3  # The source lines that `over-memory` names.
_LEAST_NAMED = 1 / 20  # Each holds at least this share of what the largest does.
_WORTH_DONATING = 1 / 10  # Donation is advised if it frees this share of the temporaries' size.
_LONG_SEQUENCE = 1024  # Two equal dimensions of this length are taken for attention scores.
_SMALLEST_CONSTANT = 2**20  # Closed-over arrays get a note from here,
_LARGE_CONSTANT = 32 * 2**20  # and a warning from here,
_CONSTANTS_SHARE_OF_CAPACITY = 0.01  # or from this share of a device's memory.
_LARGE_DONATION = 2**20  # An unused donation that is smaller gets only a note.

_AS_ARGUMENT = "pass the array to the step as an argument, and shard it"
_LESS_BATCH = "give each device less of the batch, or accumulate gradients over microbatches"


def over_memory(run: RunRecord, context: DumpContext, evidence: Evidence) -> list[Finding]:
    if run.hardware is None or run.fits is not False:
        return []
    if state := assignment.state_findings(run.placement, run.hardware):
        return state
    groups = _largest_lines(run.peak)
    what = (
        f"The step takes {size(run.total_bytes)} a device, of which {size(run.temp_bytes)} "
        f"are temporaries and {size(run.output_bytes)} results"
    )
    fix = _fixes(groups, run.total_bytes - run.hardware.memory_bytes, run, context, evidence)
    # The CPU compiler's temporaries are too rough to rest an error on.
    held = run.total_bytes - run.temp_bytes
    is_sure = run.compiler != "cpu" or held > run.hardware.memory_bytes
    found = assignment.over_memory(what, run.hardware, fix, "error" if is_sure else "warning")
    message = found.message
    if groups:
        message += " The largest at the peak, besides the arguments:"
        for group in groups:
            message += f"\n- {_described(group)}"
    return [replace(found, message=message)]


def _fixes(
    groups: Sequence[Sequence[Buffer]],
    excess: int,
    run: RunRecord,
    context: DumpContext,
    evidence: Evidence,
) -> str:
    """Advice on the largest buffers, until they account for the `excess` bytes."""
    fixes = []
    spare = _donation_would_free(run, context)
    donates = spare > 0 and spare >= min(excess, run.temp_bytes * _WORTH_DONATING)
    if donates:
        fixes.append(
            "let the results reuse the state's memory: pass donate_argnums, here and to jit"
        )
        excess -= spare
    for group in groups:
        if excess > 0 and not (donates and group[0].kind == "result"):
            fixes.append(_advice(group[0], run, evidence))
            excess -= _bytes(group)
    return ". Also ".join(dict.fromkeys(fixes or [_LESS_BATCH])) + "."


def _largest_lines(peak: Sequence[Buffer]) -> list[list[Buffer]]:
    """The buffers of the costliest lines, largest first. Layers that are not scanned share one."""
    groups = defaultdict(list)
    for buffer in peak:
        if buffer.kind not in ("argument", "gap"):
            groups[buffer.kind, buffer.source].append(buffer)
    ordered = sorted(groups.values(), key=_bytes, reverse=True)[:_MOST_NAMED]
    return [group for group in ordered if _bytes(group) >= _LEAST_NAMED * _bytes(ordered[0])]


def _bytes(buffers: Sequence[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _described(group: Sequence[Buffer]) -> str:
    first = group[0]
    kinds = {"saved": "saved for the backward pass", "temporary": "of temporaries"}
    kind = kinds.get(first.kind, f"of {first.kind}s")
    types = Counter(type_text(buffer.dtype, buffer.shape) for buffer in group)
    shown = [text if number == 1 else f"{number} × {text}" for text, number in types.items()]
    return f"{size(_bytes(group))} {kind} {at_line(first)}: {listed(shown, most=2)}"


def _donation_would_free(run: RunRecord, context: DumpContext) -> int:
    """The bytes of results that have the type of an argument which is not donated."""
    results = Counter((x.shape, x.dtype, x.bytes) for x in run.peak if x.kind == "result")
    kept = [leaf for leaf in run.placement if leaf.path not in context.donated]
    arguments = Counter((x.info.shard_shape, x.dtype, x.shard_bytes) for x in kept)
    if not run.timeline:  # The results are not listed.
        return min(run.output_bytes, sum(leaf.shard_bytes for leaf in kept))
    return sum(nbytes * number for (_, _, nbytes), number in (results & arguments).items())


def _advice(buffer: Buffer, run: RunRecord, evidence: Evidence) -> str:
    line = buffer.source or "that line"
    if buffer.kind == "constant":
        return _AS_ARGUMENT
    if buffer.source in evidence.unsharded_random and buffer.kind != "result":
        return (
            "let each device draw only its own random numbers, with "
            "jax.config.update('jax_threefry_partitionable', True)"
        )
    if buffer.name == "all-gather":
        return f"avoid the all-gather at {line}, or shard that array over another axis too"
    if buffer.kind == "result" and evidence.donations and evidence.donations.unreused:
        return "let the result reuse its argument, as the donation-unused finding says"
    value = _value_of(buffer, run)
    if value and (axes := _idle_axes(value, buffer, run)) and (spec := spec_with(value, axes)):
        if buffer.kind == "result":
            return f"return the result of {line} sharded, with {format_spec(spec)} in out_specs"
        return (
            f"shard the {value.info.type_text} of {line} over {axes_text(axes)}: add "
            f"jax.lax.with_sharding_constraint(x, {format_spec(spec)})"
        )
    if _is_attention_scores(buffer):
        return (
            f"keep no matrix of scores at {line}: use a fused kernel, such as "
            "jax.nn.dot_product_attention(..., implementation='cudnn')"
        )
    # In a float32 step, the CPU compiler shows what remat saves only for layers in a scan.
    drops_barriers = run.compiler == "cpu" and all(x.dtype != "bfloat16" for x in run.work)
    if buffer.kind == "saved" and drops_barriers and not evidence.has_loop:
        return (
            f"wrap the layer around {line} in jax.checkpoint. The CPU compiler shows that saving "
            "only for layers in a lax.scan"
        )
    if buffer.kind == "saved" and not evidence.has_remat:
        return (
            f"wrap the layer around {line} in jax.checkpoint, to compute it again and not save it"
        )
    if buffer.kind == "result":
        return f"return less from {line}, or use more devices"
    if buffer.phase:
        return _LESS_BATCH
    return f"work through {line} in pieces, with jax.lax.map(f, x, batch_size=...)"


def _value_of(buffer: Buffer, run: RunRecord) -> Value | None:
    """A value of the buffer's line that has its size. A scan's stack has one more dimension."""
    sizes = (math.prod(buffer.shape), math.prod(buffer.shape[1:]))
    values = [x for x in run.values if x.source == buffer.source and not x.manual]
    for elements in sizes:
        for value in values:
            if math.prod(value.shard_shape) == elements:
                return value
    return None


def _idle_axes(value: Value, buffer: Buffer, run: RunRecord) -> tuple[str, ...]:
    """Tensor parallelism replicates activations on purpose. Only the batch's axes are idle."""
    axes = tuple(axis for axis in value.info.replica_axes if axis in run.mesh.sizes)
    roles = zip(run.placement, run.placement.roles, strict=True)
    batch = {x for leaf, role in roles if role == INPUT for x in used_axes(leaf.info.entries)}
    if buffer.kind == "result" or not (buffer.phase and batch):
        return axes
    return tuple(axis for axis in axes if axis in batch)


def _is_attention_scores(buffer: Buffer) -> bool:
    lengths = Counter(length for length in buffer.shape if length >= _LONG_SEQUENCE)
    return buffer.kind != "result" and len(buffer.shape) > 3 and 2 in lengths.values()


def large_constants(run: RunRecord, evidence: Evidence) -> Iterator[Finding]:
    """Masks and tables of a few MiB are common and harmless beside a large model."""
    capacity = run.hardware.memory_bytes if run.hardware else math.inf
    large = min(_LARGE_CONSTANT, run.argument_bytes, capacity * _CONSTANTS_SHARE_OF_CAPACITY)
    constants = [buffer for buffer in run.peak if buffer.kind == "constant"]
    if (
        evidence.memory.closed_over is not None
    ):  # The others are tables that XLA computed in advance.
        constants = [x for x in constants if math.prod(x.shape) in evidence.memory.closed_over]
    if (total := _bytes(constants)) < _SMALLEST_CONSTANT:
        return
    shown = [f"{type_text(x.dtype, x.shape)}, used {at_line(x)}" for x in constants]
    message = (
        f"The step closes over {size(total)} of arrays: {listed(shown)}. They become part of the "
        "program, whole on every device, whatever their sharding."
    )
    severity: Severity = "warning" if total >= large else "note"
    yield Finding("large-constant", severity, (), message, f"{_AS_ARGUMENT}.")


def drifts(context: DumpContext, donations: Donations) -> Iterator[Finding]:
    """Arguments whose next value comes back with another sharding."""
    for path, after in context.successors.items():
        before = context.placement[path]
        if _has_drifted(before.info, after.info):
            spec = format_spec(trimmed(before.info.entries))
            where = _where_made(after, donations)
            message = (
                f"It goes in as {before.info.place_text}. Its next value, made "
                f"{at_line(where)}, comes back {_placement_text(after.info)}. "
                "The next call compiles the step again, or with in_shardings is refused."
            )
            fix = (
                f"ask for {spec} for that result, in out_specs or in the jit's out_shardings. "
                f"Or place the argument {_placement_text(after.info)} from the start."
            )
            yield Finding("sharding-drifts", "warning", (path,), message, fix)


def _placement_text(info: LeafInfo) -> str:
    """Where a dump does not have a result's spec, its note says what is known."""
    return info.note if info.spec is None else f"as {info.place_text}"


def _has_drifted(before: LeafInfo, after: LeafInfo) -> bool:
    return after.spec is None or _splits(before) != _splits(after) or before.memory != after.memory


def _splits(info: LeafInfo) -> list[list[str]]:
    return splitting_axes(info.entries, info.mesh.sizes if info.mesh else {})


def _where_made(successor: Leaf, donations: Donations) -> Where:
    """An update that is more than arithmetic on each element is known only by its type."""
    if updates := donations.updates.get(successor.path):
        return updates[0].where
    for result in donations.results:
        if (result.array.shape, result.array.jax_dtype) == (successor.shard_shape, successor.dtype):
            return result.where
    return Where()


def unused_donations(context: DumpContext, donations: Donations) -> Iterator[Finding]:
    for path in donations.unreused:
        before, after = context.placement[path], context.successors.get(path)
        dtype = before.dtype
        severity: Severity = "warning" if before.shard_bytes >= _LARGE_DONATION else "note"
        if after is not None and after.dtype != dtype:
            severity = "warning"  # The next call compiles again, however small the array is.
            cause, fix = _dtype_changes(dtype, after.dtype, _where_made(after, donations))
        elif after is not None and _has_drifted(before.info, after.info):
            where = _where_made(after, donations)
            cause = (
                f"its next value, made {at_line(where)}, comes back {_placement_text(after.info)}"
            )
            fix = "return it placed as it went in, as the sharding-drifts finding says."
        elif after is not None:
            continue  # Its next value took the place of another donated argument.
        elif update := _recast_update(before, donations):
            cause, fix = _dtype_changes(dtype, update.array.jax_dtype, update.where)
        else:
            severity, cause = "note", "no result of its shape and dtype is left to take its place"
            fix = "do not donate it, or return its next value. The call deletes it all the same."
        message = f"It is donated, but its memory is not reused: {cause}."
        yield Finding("donation-unused", severity, (path,), message, fix)


def _dtype_changes(before: str, after: str, where: Where) -> tuple[str, str]:
    cause = f"it goes in as {before}, and its next value, made {at_line(where)}, is {after}"
    return cause, f"cast that value back with .astype({before!r}), or keep the argument in {after}."


def _recast_update(argument: Leaf, donations: Donations) -> StepResult | None:
    """An update of the argument that has its shape and another dtype."""
    for result in donations.updates.get(argument.path, ()):
        is_recast = result.array.jax_dtype != argument.dtype
        if is_recast and not result.is_aliased and result.array.shape == argument.shard_shape:
            return result
    return None
