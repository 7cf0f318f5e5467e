"""The shapes that a mesh can take."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from jaxviz import limits
from jaxviz.placement.shapes import factorings
from jaxviz.text import closest

_MANY_AXES = 8


def as_devices(given: Any) -> int:
    if not isinstance(given, Integral) or given < 1:
        raise ValueError(f"devices is {given!r}. Give a whole number from 1, such as 512.")
    limits.require(int(given), limits.DEVICES, "devices", "Use a smaller mesh.")
    return int(given)


def as_fixed(given: Any, axes: Sequence[str], options: Sequence[str] = ()) -> dict[str, Any]:
    """The sizes that the user pinned. `options` are other names that may stand among them."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"fixed is {given!r}. Give sizes by axis, as in {{{axes[-1]!r}: 1}}.")
    fixed = dict(given or {})
    for name, size in fixed.items():
        if name in options:
            continue
        if name not in axes:
            known = [*axes, *options]
            guess = closest(str(name), known)
            hint = f"Did you mean {guess!r}?" if guess else f"Choose from {', '.join(known)}."
            raise ValueError(f"fixed names {name!r}, which is no axis of the mesh. {hint}")
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"fixed gives {name!r} the size {size!r}. Give a whole number from 1.")
        fixed[name] = int(size)
    return fixed


def swept_shapes(
    devices: int, sizes: Mapping[str, int], used: Collection[str], fixed: Mapping[str, int]
) -> list[tuple[int, ...]]:
    """A mesh of many axes lists all that a job might use. Those that this one does not stay 1."""
    free = [axis for axis in sizes if axis not in fixed]
    unused = []
    if len(free) > _MANY_AXES:
        unused = [axis for axis in free if sizes[axis] == 1 and axis not in used]
    if unused == free:
        unused = free[1:]
    return pinned_shapes(devices, list(sizes), {**dict.fromkeys(unused, 1), **fixed})


def pinned_shapes(
    devices: int, axes: Sequence[str], fixed: Mapping[str, int]
) -> list[tuple[int, ...]]:
    """Every shape of these axes in which those of `fixed` have their sizes."""
    free, taken = [axis for axis in axes if axis not in fixed], math.prod(fixed.values())
    if devices % taken or (not free and taken != devices):
        raise ValueError(
            f"The fixed axes take {taken:,} devices together, which "
            f"{'does not divide' if free else 'is not'} {devices:,}. Change a size, or devices."
        )
    rests = list(itertools.islice(factorings(devices // taken, len(free)), limits.SWEPT_SHAPES + 1))
    fix = f"Use fewer axes, or pin some, as in fixed={{{axes[0]!r}: 1}}."
    limits.require(len(rests), limits.SWEPT_SHAPES, "or more shapes", fix)
    chosen = ({**fixed, **dict(zip(free, rest, strict=True))} for rest in rests)
    return [tuple(sizes[axis] for axis in axes) for sizes in chosen]
