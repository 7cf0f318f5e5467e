"""What the findings need to know of a program, beyond what a `DryRun` keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jaxviz.compiler.records import Array, Collective, Where
from jaxviz.placement.specs import Entries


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
