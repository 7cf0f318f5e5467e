"""Phrases that the findings of a dry run share."""

from collections.abc import Iterable

from jaxviz.compiler.records import Collective, Value, Where
from jaxviz.placement.specs import Entries, axes_of, entry_of, trimmed, used_axes, ways
from jaxviz.text import listed


def at(record: Where | Collective) -> str:
    """A line in a shared helper says little, so its scope or else its caller follows."""
    if not record.source:
        return "at an unknown line"
    if record.scope:
        return f"at {record.source} (in {record.scope})"
    if len(record.stack) > 1:
        return f"at {record.source} (from {record.stack[-2]})"
    return f"at {record.source}"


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


# One change cures the gather and the repeated work of such a scan.
SCAN_FIX = (
    "scan over a dimension that is not sharded. Split a batch into n microbatches with "
    "x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), so that every device has a part of each. "
    "Shard stacked layers along another dimension than the first."
)
