"""What the findings know of a program beyond its run, and the phrases that they share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxviz.placement.specs import Entries, axes_of, entry_of, trimmed, used_axes, ways
from jaxviz.steps.records import Array, Collective, Value, Where
from jaxviz.text import listed


@dataclass(frozen=True)
class Gather:
    """An all-gather that XLA put in, and what becomes of its array.

    Attributes:
        origin: The path of the argument that it is a slice or a cast of, or "".
        spec: The array's spec before the gather.
        unpartitioned: The name of an operation on it that XLA cannot partition, or "".
        is_used: Whether anything but a matmul or a lookup computes with it.
        is_resharded: Whether it is cut up again.
        partner: The elements of the largest array that it meets in a matmul or a lookup, were
            that gathered in its place. 0 if it meets none.
        is_returned: Whether it becomes a result of the step.
        is_scanned: Whether a scan then takes one slice of it at a time.
    """

    collective: Collective
    origin: str
    spec: Entries
    unpartitioned: str
    is_used: bool
    is_resharded: bool
    partner: int
    is_returned: bool
    is_scanned: bool


@dataclass(frozen=True)
class Result:
    """One result on one device. `is_aliased` if it reuses the memory of a donated argument."""

    array: Array
    where: Where
    is_aliased: bool


@dataclass
class Evidence:
    """A part that could not be read stays empty.

    Attributes:
        unreused: The paths of donated arguments whose memory no result takes.
        updates: For a donated argument's path, the results that are updates of it.
        scanned_axes: The mesh axes that shard a dimension which a scan runs over, and that scan.
        closed_over: The elements of each array that the step closes over. None if unknown.
        whole_random: The lines that draw random bits in a way that XLA cannot shard.
        has_remat: Whether the step uses `jax.checkpoint`.
        has_loop: Whether a gradient is taken through a loop.
        skipped: What could not be read, each with the reason.
    """

    gathers: Sequence[Gather] = ()
    results: Sequence[Result] = ()
    unreused: list[str] = field(default_factory=list)
    updates: dict[str, Sequence[Result]] = field(default_factory=dict)
    scanned_axes: Mapping[str, Where] = field(default_factory=dict)
    closed_over: set[int] | None = None
    whole_random: set[str] = field(default_factory=set)
    has_remat: bool = False
    has_loop: bool = False
    skipped: list[str] = field(default_factory=list)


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
