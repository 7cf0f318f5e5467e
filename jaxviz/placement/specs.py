"""Partition specs as plain tuples, and what makes one unfit for a shape."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxviz.text import count

Entry = str | tuple[str, ...] | None
Entries = tuple[Entry, ...]


def axes_of(entry: Entry) -> tuple[str, ...]:
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else entry


def entry_of(axes: Iterable[str]) -> Entry:
    names = tuple(axes)
    if len(names) == 1:
        return names[0]
    return names or None


def used_axes(spec: Sequence[Entry]) -> list[str]:
    return [axis for entry in spec for axis in axes_of(entry)]


def partitions(spec: Any) -> tuple[Any, ...]:
    """The entries of a tuple or of a JAX spec, which refuses iteration when unreduced."""
    return tuple(getattr(spec, "partitions", spec))


def trimmed(spec: Sequence[Entry]) -> Entries:
    entries = list(spec)
    while entries and entries[-1] is None:
        entries.pop()
    return tuple(entries)


def padded(spec: Sequence[Entry], rank: int) -> Entries:
    return tuple(spec) + (None,) * (rank - len(spec))


def format_spec(spec: Sequence[Entry]) -> str:
    return f"P({', '.join(map(repr, spec))})"


def ways(entry: Entry, sizes: Mapping[str, int]) -> int:
    """Into how many shards an entry cuts its dimension."""
    return math.prod(sizes[axis] for axis in axes_of(entry))


def splitting_axes(spec: Sequence[Entry], sizes: Mapping[str, int]) -> list[list[str]]:
    """The axes of each entry, less those of size 1, which split nothing."""
    return [[axis for axis in axes_of(entry) if sizes[axis] > 1] for entry in spec]


class Spec(tuple[Entry, ...]):
    """One entry per dimension. Equal to any tuple or `PartitionSpec` that means the same."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) and not hasattr(other, "unreduced"):
            return NotImplemented
        return trimmed(self) == trimmed(partitions(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(trimmed(self))

    def __repr__(self) -> str:
        return format_spec(self)


class Problem(NamedTuple):
    code: str
    message: str
    other_fix: str = ""


def problems(shape: Sequence[int], spec: Entries, sizes: Mapping[str, int]) -> list[Problem]:
    """Every reason that JAX would refuse `spec` for `shape` on a mesh of these axis sizes."""
    found = []
    if len(spec) > len(shape):
        message = (
            f"{format_spec(spec)} describes {count(len(spec), 'dimension')}, "
            f"but shape {tuple(shape)} has {len(shape)}."
        )
        found.append(Problem("rank", message))
    for axis, uses in Counter(used_axes(spec)).items():
        if axis not in sizes:
            known = ", ".join(map(repr, sizes))
            message = f"{format_spec(spec)} names axis {axis!r}, but the mesh has only {known}."
            found.append(Problem("unknown-axis", message, f"Or add {axis!r} to the mesh."))
        if uses > 1:
            message = f"{format_spec(spec)} uses axis {axis!r} {uses} times; once is the most."
            found.append(Problem("repeated-axis", message))
    for dimension, (length, entry) in enumerate(zip(shape, spec, strict=False)):
        entry = entry_of(axis for axis in dict.fromkeys(axes_of(entry)) if axis in sizes)
        shards = ways(entry, sizes)
        if length % shards:
            noun, verb = ("axis", "does") if isinstance(entry, str) else ("axes", "do")
            message = (
                f"Dimension {dimension} has size {length}, which mesh {noun} {entry!r} "
                f"({shards:,} devices) {verb} not divide."
            )
            padding = f"Or pad {length} to {length + -length % shards}."
            found.append(Problem("indivisible", message, padding))
    return found
