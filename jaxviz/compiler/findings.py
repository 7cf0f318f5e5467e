"""What is wrong with a dry run's result."""

import math
from collections.abc import Iterator, Sequence

from jaxviz.checks.report import Finding
from jaxviz.compiler.result import DryRun
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.specs import axes_of, ways
from jaxviz.planning import memory
from jaxviz.text import listed, size

_SMALLEST_LARGE_GATHER = 32 * 2**20
_SHARE_OF_CAPACITY, _HARMLESS_SHARE_OF_CAPACITY = 0.1, 0.01
_SHARE_OF_ARGUMENTS = 0.5


def judge(run: DryRun) -> list[Finding]:
    """Every finding of a run whose `findings` so far are the plan's own warnings."""
    return [*_over_memory(run), *run.findings, *_large_gathers(run), *_gaps(run)]


def _over_memory(run: DryRun) -> list[Finding]:
    if run.hardware is None or run.fits is not False:
        return []
    if state := memory.state_findings(run.placement, run.hardware):
        return state
    what = (
        f"The step takes {size(run.total_bytes)} a device, of which {size(run.temp_bytes)} "
        f"are temporaries and {size(run.output_bytes)} results"
    )
    fix = (
        "give each device less of the batch. Keep activations sharded like the batch, with "
        "jax.lax.with_sharding_constraint, and wrap layers in jax.checkpoint."
    )
    if run.total_bytes - run.output_bytes <= run.hardware.memory_bytes:
        fix = "let the results reuse the state's memory: pass donate_argnums, here and to jit."
    # The CPU compiler's temporaries are too rough to rest an error on.
    held = run.argument_bytes + run.output_bytes
    is_sure = run.compiler != "cpu" or held > run.hardware.memory_bytes
    return [memory.over_memory(what, run.hardware, fix, "error" if is_sure else "warning")]


def _large_gathers(run: DryRun) -> Iterator[Finding]:
    """A gather is large if it makes more than the device held, or fills a tenth of the device."""
    held, whole = sum(run.placement.bytes_per_mesh.values()), run.placement.whole_bytes
    capacity = run.hardware.memory_bytes if run.hardware else math.inf
    room = capacity * _SHARE_OF_CAPACITY
    seen = set()
    for gather in sorted(run.collectives, key=lambda collective: -collective.bytes):
        array = max(gather.arrays, key=lambda array: array.nbytes, default=None)
        if gather.kind != "all-gather" or array is None or gather.source in seen:
            continue
        if array.nbytes < max(min(held, room), _SMALLEST_LARGE_GATHER):
            continue
        paths = tuple(x.path for x in run.placement if _gathers(x.info, gather.axes, array.shape))
        if paths and array.nbytes < min(whole * _SHARE_OF_ARGUMENTS, room):
            continue  # FSDP gathers one weight at a time, on purpose.
        seen.add(gather.source)
        message = (
            f"An all-gather over {', '.join(map(repr, gather.axes))} at "
            f"{gather.source or 'an unknown line'} makes {array}, {size(array.nbytes)}, on every "
            f"device, which undoes its sharding. All arguments together take {size(held)} a device."
        )
        fix = (
            "keep that value sharded, with jax.lax.with_sharding_constraint or out_specs, or "
            "shard the other operand to match it."
        )
        is_harmless = run.hardware and array.nbytes < capacity * _HARMLESS_SHARE_OF_CAPACITY
        yield Finding("large-gather", "note" if is_harmless else "warning", paths, message, fix)


def _gathers(info: LeafInfo, axes: tuple[str, ...], shape: tuple[int, ...]) -> bool:
    """Whether gathering this argument over `axes`, whole or one layer of it, gives `shape`."""

    def lengths(given: Sequence[int]) -> list[int]:
        return sorted(length for length in given if length > 1)

    sizes = info.holder.sizes if info.holder else {}
    gathered = []
    for length, entry in zip(info.shard_shape, info.entries, strict=True):
        gathered.append(length * ways(tuple(set(axes_of(entry)) & set(axes)), sizes))
    has_grown = gathered != list(info.shard_shape)
    return has_grown and lengths(shape) in (lengths(gathered), lengths(gathered[1:]))


def _gaps(run: DryRun) -> Iterator[Finding]:
    if open_ended := [c for c in run.collectives if c.count is None]:
        where = listed(list(dict.fromkeys(f"{c.kind} at {c.source}" for c in open_ended)))
        message = (
            f"The count is unknown for {where}: a loop or a branch depends on the data. "
            "Totals count each of these once."
        )
        fix = "for a full count, use lax.scan, or a fori_loop with fixed bounds."
        yield Finding("partly-checked", "note", (), message, fix)
    if run.unread:
        message = f"Left out of the traffic, since it could not be read: {listed(run.unread)}."
        fix = "allow for it by hand. The memory figures are not affected."
        yield Finding("partly-checked", "note", (), message, fix)
