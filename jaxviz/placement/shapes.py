"""The shapes that a number of devices can take."""

import math
from collections.abc import Iterator

Shape = tuple[int, ...]


def factorings(devices: int, axes: int) -> Iterator[Shape]:
    """Every shape of that many axes and devices, the largest first axis first."""
    if axes <= 1:
        yield (devices,) * axes
        return
    for size in reversed(divisors(devices)):
        for rest in factorings(devices // size, axes - 1):
            yield (size, *rest)


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
