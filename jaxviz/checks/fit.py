"""Does a spec fit a shape, and if not, which is the nearest that does?"""

from collections.abc import Mapping, Sequence

from jaxviz.checks.report import Finding
from jaxviz.placement.specs import (
    Entries,
    axes_of,
    entry_of,
    format_spec,
    padded,
    problems,
    used_axes,
    ways,
)
from jaxviz.text import closest


def spec_findings(
    paths: tuple[str, ...], shape: Sequence[int], spec: Entries, sizes: Mapping[str, int]
) -> list[Finding]:
    found = problems(shape, spec, sizes)
    if not found:
        return []
    fix = _advice(shape, spec, nearest_spec(shape, spec, sizes))
    return [
        Finding(code, "error", paths, message, f"{fix} {other_fix}".rstrip())
        for code, message, other_fix in found
    ]


def nearest_spec(shape: Sequence[int], spec: Entries, sizes: Mapping[str, int]) -> Entries:
    """A spec that fits. An axis that does not fit moves to another dimension, or is dropped."""
    if not problems(shape, spec, sizes):
        return spec
    kept: list[list[str]] = [[] for _ in shape]

    def fits(axis: str, dimension: int) -> bool:
        return shape[dimension] % ways((*kept[dimension], axis), sizes) == 0

    unused = [axis for axis in sizes if axis not in used_axes(spec)]
    homeless: list[str] = []
    for dimension, entry in enumerate(spec):
        for name in axes_of(entry):
            axis = name if name in sizes else closest(name, unused)
            if axis is None or any(axis in axes for axes in kept):
                continue
            if dimension < len(shape) and fits(axis, dimension):
                kept[dimension].append(axis)
                homeless = [other for other in homeless if other != axis]
            elif axis not in homeless:
                homeless.append(axis)
    for axis in homeless:
        if homes := [dimension for dimension in range(len(shape)) if fits(axis, dimension)]:
            kept[max(homes, key=lambda d: (not kept[d], shape[d], d))].append(axis)
    return tuple(map(entry_of, kept)) if any(kept) else ()


def _advice(shape: Sequence[int], spec: Entries, nearest: Entries) -> str:
    if not nearest:
        return "replicate it: P()."
    for dimension, (old, new) in enumerate(zip(padded(spec, len(shape)), nearest, strict=False)):
        if old is None and new is not None:
            length = shape[dimension]
            return f"shard dimension {dimension} (size {length}) instead: {format_spec(nearest)}."
    return f"use {format_spec(nearest)}."
