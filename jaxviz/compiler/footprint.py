"""A step's memory on one device: XLA's totals, and the buffers that make them up."""

from collections.abc import Iterator, Sequence

from jaxviz.compiler.dump import Totals
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Array, Buffer
from jaxviz.placement.records import Placement

UNLISTED = "buffers that XLA did not list"
UNUSED = "reserved but unused at the peak (fragmentation and alignment)"
_SMALLEST_CONSTANT = 2**16  # Smaller ones are XLA's own scalars and tables.


def arguments(placement: Placement) -> Iterator[Buffer]:
    for leaf in placement:
        if leaf.info.device_bytes:
            yield Buffer("argument", leaf.path, leaf.shard_bytes, leaf.info.shard_shape, leaf.dtype)


def constants(program: Program) -> Iterator[Buffer]:
    """XLA's totals leave these out."""
    for computation, instruction in program.module:
        if instruction.opcode == "constant" and "[]" not in instruction.result:
            for array in instruction.arrays:
                if array.nbytes >= _SMALLEST_CONSTANT:
                    yield constant(program, Spot(computation, instruction), array)


def constant(program: Program, spot: Spot, array: Array) -> Buffer:
    place = program.sources.first_use(spot.computation, spot.instruction).place()
    return Buffer("constant", "constant", array.nbytes, array.shape, array.jax_dtype, **place)


def completed(buffers: Sequence[Buffer], totals: Totals, gap: str) -> tuple[Buffer, ...]:
    """Largest first, with what makes them add up to XLA's totals."""
    gaps = []
    if padding := totals.arguments - sum(x.bytes for x in buffers if x.kind == "argument"):
        gaps.append(Buffer("gap", "padding of the arguments", padding))
    listed = sum(x.bytes for x in buffers if x.kind not in ("argument", "constant"))
    if rest := totals.outputs + totals.temporaries - listed:
        gaps.append(Buffer("gap", gap if rest > 0 else "listed, but not in device memory", rest))
    return tuple(sorted([*buffers, *gaps], key=lambda buffer: -buffer.bytes))
