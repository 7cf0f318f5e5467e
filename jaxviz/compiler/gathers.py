"""Telling a gather that undoes a sharding from the layer-by-layer gathers that FSDP is made of."""

import math
from collections.abc import Iterator, Sequence

from jaxviz.checks.report import Finding
from jaxviz.compiler.hlo.collectives import Collective
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import axes_of
from jaxviz.text import size

_SMALLEST = 32 * 2**20
_SHARE_OF_CAPACITY = 0.1
_SHARE_OF_ARGUMENTS = 0.5
_HARMLESS_SHARE_OF_CAPACITY = 0.01


def findings(
    collectives: Sequence[Collective], placement: Placement, hardware: Hardware | None
) -> Iterator[Finding]:
    """A gather is large if it makes more than the device held, or fills a tenth of the device."""
    held = sum(placement.bytes_per_mesh.values())
    whole = placement.whole_bytes
    room = hardware.memory_bytes * _SHARE_OF_CAPACITY if hardware else math.inf
    seen = set()
    for gather in sorted(collectives, key=lambda collective: -collective.bytes):
        array = max(gather.arrays, key=lambda array: array.nbytes, default=None)
        if gather.kind != "all-gather" or array is None or gather.source in seen:
            continue
        if array.nbytes < max(min(held, room), _SMALLEST):
            continue
        paths = _sharded_arguments(array.shape, gather.axes, placement)
        if paths and array.nbytes < min(whole * _SHARE_OF_ARGUMENTS, room):
            continue  # One weight among many, gathered for its turn.
        seen.add(gather.source)
        message = (
            f"An all-gather over {', '.join(map(repr, gather.axes))} at "
            f"{gather.source or 'an unknown line'} makes {array}, {size(array.nbytes)}, on every "
            f"device, which undoes its sharding. All arguments together take {size(held)} a device."
        )
        fix = (
            "keep that value sharded, with jax.lax.with_sharding_constraint or out_specs, or "
            "shard the other operand to match it."
        )
        is_harmless = (
            hardware and array.nbytes < hardware.memory_bytes * _HARMLESS_SHARE_OF_CAPACITY
        )
        yield Finding("large-gather", "note" if is_harmless else "warning", paths, message, fix)


def _sharded_arguments(
    shape: tuple[int, ...], axes: tuple[str, ...], placement: Placement
) -> tuple[str, ...]:
    """The arguments that, or one layer of which, a gather of this shape could have put together."""

    def lengths(given: Sequence[int]) -> list[int]:
        return sorted(length for length in given if length > 1)

    paths = []
    for leaf in placement:
        info = leaf.info
        sizes = info.holder.sizes if info.holder else {}
        gathered = [
            length * math.prod(sizes[axis] for axis in axes_of(entry) if axis in axes)
            for length, entry in zip(info.shard_shape, info.entries, strict=True)
        ]
        if gathered != list(info.shard_shape) and lengths(shape) in map(
            lengths, (gathered, gathered[1:])
        ):
            paths.append(leaf.path)
    return tuple(paths)
