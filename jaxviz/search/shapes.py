"""The shapes that a mesh can take."""

import math
from collections.abc import Iterator


def factorings(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Every shape of that many axes and devices, the largest first axis first."""
    low = [n for n in range(1, math.isqrt(devices) + 1) if devices % n == 0]
    divisors = sorted({*low, *(devices // n for n in low)}, reverse=True)

    def shapes(left: int, axes: int) -> Iterator[tuple[int, ...]]:
        if axes == 1:
            yield (left,)
            return
        for size in divisors:
            if left % size == 0:
                yield from ((size, *rest) for rest in shapes(left // size, axes - 1))

    return shapes(devices, axes)
