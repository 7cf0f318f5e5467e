"""The shapes that a mesh can take."""

import math
from collections.abc import Iterator


def factorings(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Every shape of that many axes and devices, the largest first axis first."""
    if axes == 1:
        yield (devices,)
        return
    low = [n for n in range(1, math.isqrt(devices) + 1) if devices % n == 0]
    for size in sorted({*low, *(devices // n for n in low)}, reverse=True):
        for rest in factorings(devices // size, axes - 1):
            yield (size, *rest)
