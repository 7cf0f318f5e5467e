"""The arithmetic of a step, and how much of it devices repeat."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxviz.compiler.hlo import flops, flow, shardings
from jaxviz.compiler.hlo.module import Computation, Instruction, UnreadableError
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Array, Where, Work
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import axes_of, ways

_PADDING = 1.25  # Below this, with no axis idle, more than a share pads an uneven split.


class _Kind(NamedTuple):
    where: Where
    dtype: str
    is_sure: bool
    is_attention: bool


def read(local: Program, whole: Program, mesh: DeviceMesh) -> list[Work]:
    """One device's work, held against its fair share of the `whole` program's, if there is one."""
    kinds: Counter[_Kind] = Counter()
    moved: defaultdict[_Kind, Counter[str]] = defaultdict(Counter)
    done: Counter[Where] = Counter()
    for computation, matmul, kind, amount in _matmuls(local):
        if not kind.is_attention:
            moved[kind].update(_moved(computation, matmul, local.count(computation.name) or 1))
        kinds[kind] += amount
        done[kind.where] += amount
    share: defaultdict[Where, float] = defaultdict(float)
    idle: defaultdict[Where, Counter[str]] = defaultdict(Counter)
    for computation, matmul, (where, *_), amount in _matmuls(whole):
        try:
            result = shardings.read(matmul.sharding, mesh)
            operands = [shardings.read(computation[x].sharding, mesh) for x in matmul.operands]
        except UnreadableError:
            share[where] = math.inf
            continue
        share[where] += amount * ways(result.manual, result.mesh.sizes) / mesh.size
        for axis in {x for x, length in mesh.sizes.items() if length > 1} - result.axes:
            idle[where][axis] += all(axis not in operand.axes for operand in operands)
    found = []
    for kind, amount in kinds.items():
        where, dtype, is_sure, is_attention = kind
        repeats = done[where] / share[where] if share[where] else 1.0
        if repeats < _PADDING and not (repeats > 1 and idle[where].total()):
            repeats = 1.0
        axes = _axes(repeats, idle[where], mesh) if repeats > 1 else ()
        details = {**moved[kind], **where.place(), "is_attention": is_attention}
        found.append(Work(amount, repeats, axes, dtype, is_sure, **details))
    return found


def _moved(computation: Computation, matmul: Instruction, count: int) -> dict[str, int]:
    operands = [array for name in matmul.operands for array in computation[name].arrays]
    results = [array for array in matmul.arrays if array.dtype != "s8"]  # Not cuBLAS's workspace.
    return {
        "operand_bytes": count * sum(array.nbytes for array in operands),
        "result_bytes": count * sum(array.nbytes for array in results),
        "calls": count,
    }


def _axes(repeats: float, idle: Counter[str], mesh: DeviceMesh) -> tuple[str, ...]:
    """The axes that explain a factor. Those that shard no operand either are the likeliest."""
    # With no idle axis, XLA gathers the operands because it cannot partition the operation.
    likeliest = [x for x in mesh.axis_names if (x in idle or not idle) and mesh.sizes[x] > 1]
    likeliest.sort(key=lambda axis: -idle[axis])
    for number in range(1, len(likeliest[:8]) + 1):
        for axes in itertools.combinations(likeliest[:8], number):
            if math.isclose(ways(axes, mesh.sizes), repeats, rel_tol=0.05):
                return tuple(axis for axis in mesh.axis_names if axis in axes)
    return tuple(axis for axis in likeliest if idle[axis]) or tuple(likeliest)


def _multiplied(computation: Computation, name: str) -> Array:
    """An operand, or the float8 that it is a scaled copy of: XLA then multiplies in float8."""
    source = computation[name]
    while source.opcode in flow.MOVES or source.opcode == "multiply":
        inputs = [
            x for x in map(computation.__getitem__, source.operands) if x.opcode != "broadcast"
        ]
        if len(inputs) != 1:
            break
        if (source := inputs[0]).arrays[0].dtype.startswith("f8"):
            return source.arrays[0]
    return computation[name].arrays[0]


def _matmuls(program: Program) -> Iterator[tuple[Computation, Instruction, _Kind, int]]:
    for computation, instruction, count in program.running():
        if amount := flops.of(computation, instruction):
            operands = [_multiplied(computation, name) for name in instruction.operands[:2]]
            if instruction.opcode == "custom-call":  # A kernel's first operands may be indices.
                arrays = [computation[name].arrays[0] for name in instruction.operands]
                operands = sorted(arrays, key=lambda array: array.size)[-2:]
            widest = max(operands or instruction.arrays, key=lambda array: array.item_bits)
            where = program.sources.own(computation, instruction)
            kind = _Kind(
                where, widest.jax_dtype, count is not None, flops.is_attention(instruction)
            )
            yield computation, instruction, kind, amount * (count or 1)


def scanned_axes(whole: Program, mesh: DeviceMesh) -> dict[str, Where]:
    """The axes that shard a dimension which a scan runs over, and that scan."""
    found = {}
    for computation, instruction in whole.module:
        if instruction.opcode == "dynamic-slice" and flow.is_scans_slice(instruction):
            sharding = shardings.read(computation[instruction.operands[0]].sharding, mesh)
            for part in axes_of(sharding.spec[0]) if sharding.spec else ():
                axis = part if part in mesh.sizes else part.rpartition(":")[0]
                found[axis] = whole.sources.own(computation, instruction)
    return found
