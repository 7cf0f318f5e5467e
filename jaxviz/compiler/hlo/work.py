"""The arithmetic of a step, and how much of it devices repeat."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from jaxviz.compiler.hlo import shardings
from jaxviz.compiler.hlo.flow import MATMULS
from jaxviz.compiler.hlo.module import Computation, Instruction, UnreadableError, integers
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.hlo.sources import is_plumbing
from jaxviz.compiler.records import Where, Work
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import axes_of, ways

_PADDING = 1.25  # Below this, more than a fair share is the padding of an uneven split.


def read(local: Program, whole: Program, mesh: DeviceMesh) -> list[Work]:
    """One device's work, held against its fair share of the `whole` program's, if there is one."""
    done: Counter[Where] = Counter()
    for _, _, where, flops in _matmuls(local):
        done[where] += flops
    share: defaultdict[Where, float] = defaultdict(float)
    idle: defaultdict[Where, Counter[str]] = defaultdict(Counter)
    for computation, matmul, where, flops in _matmuls(whole):
        try:
            result = shardings.read(matmul.sharding, mesh)
            operands = [shardings.read(computation[x].sharding, mesh) for x in matmul.operands]
        except UnreadableError:
            share[where] = math.inf
            continue
        share[where] += flops * ways(result.manual, result.mesh.sizes) / mesh.size
        for axis in set(mesh.axis_names) - result.axes:
            idle[where][axis] += all(axis not in operand.axes for operand in operands)
    found = []
    for where, flops in done.items():
        repeats = flops / share[where] if share[where] else 1
        if repeats < _PADDING:
            found.append(Work(flops, **where.place()))
        else:
            found.append(Work(flops, repeats, _axes(repeats, idle[where], mesh), **where.place()))
    return found


def _axes(repeats: float, idle: Counter[str], mesh: DeviceMesh) -> tuple[str, ...]:
    """The axes that explain a factor. Those that shard no operand either are the likeliest."""
    likeliest = [axis for axis in mesh.axis_names if axis in idle and mesh.sizes[axis] > 1]
    likeliest.sort(key=lambda axis: -idle[axis])
    for number in range(1, len(likeliest[:8]) + 1):
        for axes in itertools.combinations(likeliest[:8], number):
            if math.isclose(ways(axes, mesh.sizes), repeats, rel_tol=0.05):
                return tuple(axis for axis in mesh.axis_names if axis in axes)
    return tuple(axis for axis in likeliest if idle[axis]) or tuple(likeliest)


def _matmuls(program: Program) -> Iterator[tuple[Computation, Instruction, Where, int]]:
    for computation, instruction, count in program.running():
        opcode = instruction.opcode
        if opcode in MATMULS or (opcode == "custom-call" and _is_library_call(instruction)):
            flops = _flops(computation, instruction) * (count or 1)
            yield computation, instruction, program.sources.own(computation, instruction), flops


def _is_library_call(call: Instruction) -> bool:
    """In a finished GPU program, most matmuls and convolutions are calls to cuBLAS and cuDNN."""
    return bool(re.search(r'custom_call_target="__(cublas\$|cudnn\$conv)', call.rest))


def _flops(computation: Computation, instruction: Instruction) -> int:
    result = instruction.arrays[0]
    left, right = (computation[name].arrays[0] for name in instruction.operands[:2])
    if labels := re.search(r"dim_labels=(\w+)_(\w+)->", instruction.attributes):
        if "convBackwardInput" in instruction.rest:  # The labels are the forward operation's.
            result = left
        elif "convBackwardFilter" in instruction.rest:
            result, right = right, result
        holes = re.search(r"lhs_dilate=([\dx]+)", instruction.attributes)
        dilation = math.prod(integers(holes[1])) if holes else 1
        return 2 * result.size * right.size // max(1, right.shape[labels[2].index("o")] * dilation)
    in_config = re.search(r'"lhs_contracting_dimensions":\[(.*?)\]', instruction.rest)
    summed = integers(in_config[1]) if in_config else instruction.numbers("lhs_contracting_dims")
    flops = 2 * result.size * math.prod(left.shape[dimension] for dimension in summed)
    if set(summed) & set(instruction.numbers("lhs_ragged_dims")):  # Each row is in one group.
        return flops // max(1, result.shape[0])
    return flops


def scanned_axes(whole: Program, mesh: DeviceMesh) -> dict[str, Where]:
    """The axes that shard a dimension which a scan runs over, and that scan."""
    found = {}
    for computation, instruction in whole.module:
        if instruction.opcode == "dynamic-slice" and is_plumbing(instruction):
            sharding = shardings.read(computation[instruction.operands[0]].sharding, mesh)
            for part in axes_of(sharding.spec[0]) if sharding.spec else ():
                axis = part if part in mesh.sizes else part.rpartition(":")[0]
                found[axis] = whole.sources.own(computation, instruction)
    return found
