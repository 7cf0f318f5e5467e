"""The shapes that a mesh can take."""

import math
from collections.abc import Collection, Iterator, Mapping

_MANY_AXES = 8


def swept_shapes(
    devices: int, sizes: Mapping[str, int], used: Collection[str]
) -> Iterator[tuple[int, ...]]:
    """A mesh of many axes lists all that a job might use. Those that this one does not stay 1."""
    free = list(sizes)
    if len(sizes) > _MANY_AXES:
        free = [axis for axis in sizes if sizes[axis] > 1 or axis in used] or free[:1]
    for shape in factorings(devices, len(free)):
        chosen = dict(zip(free, shape, strict=True))
        yield tuple(chosen.get(axis, 1) for axis in sizes)


def factorings(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Every shape of that many axes and devices, the largest first axis first."""
    if axes == 1:
        yield (devices,)
        return
    low = [n for n in range(1, math.isqrt(devices) + 1) if devices % n == 0]
    for size in sorted({*low, *(devices // n for n in low)}, reverse=True):
        for rest in factorings(devices // size, axes - 1):
            yield (size, *rest)
