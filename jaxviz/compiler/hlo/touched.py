"""Bytes that any compiler has to move through a device's memory to run a program.

Whatever a fusion could avoid, or whatever is in doubt, is left out.
"""

from jaxviz.compiler.hlo import flow
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.module import Instruction
from jaxviz.compiler.hlo.program import Program

# These may touch only a part of an array, as an embedding or a cache is used.
_PARTIAL = frozenset(
    {"slice", "dynamic-slice", "gather", "dynamic-update-slice", "scatter"}
    | {"conditional", "custom-call"}
)


def read(program: Program) -> int:
    """Arguments that are read whole, results that are written whole, and what scans save."""
    module = program.module
    trails = [list(flow.backwards(module, result)) for result in flow.results(module)]
    total = sum(_written(program, trail) for trail in trails)
    unchanged = {trail[-1].instruction for trail in trails}
    entry = module.computations[module.entry]
    for parameter in entry.parameters.values():
        total += _read(program, Spot(entry, parameter), is_returned=parameter in unchanged)
    return total + _saved(program, {spot.instruction for trail in trails for spot in trail})


def _written(program: Program, trail: list[Spot]) -> int:
    if trail[-1].instruction.opcode == "parameter":
        return 0
    nbytes = _in_device_memory(trail[0])
    for spot in trail:
        if spot.instruction.opcode == "dynamic-update-slice":
            nbytes = min(nbytes, _in_all_turns(program, spot.operand(1)))
        elif spot.instruction.opcode in ("scatter", "conditional", "custom-call"):
            return 0
    return nbytes


def _read(program: Program, parameter: Spot, *, is_returned: bool) -> int:
    whole = _in_device_memory(parameter)
    for use in flow.uses(program.module, parameter):
        needs_all = not is_returned if use.user is None else use.user.opcode not in _PARTIAL
        if needs_all:
            if use.sliced is None:
                return whole
            elements = _in_all_turns(program, use.sliced) * 8 // use.sliced.array.item_bits
            return min(whole, elements * parameter.array.item_bits // 8)
    return 0


def _in_device_memory(spot: Spot) -> int:
    return 0 if "S(" in spot.type or "token" in spot.type else spot.array.nbytes


def _in_all_turns(program: Program, spot: Spot) -> int:
    return spot.array.nbytes * (program.count(spot.computation.name) or 0)


def _saved(program: Program, returned: set[Instruction]) -> int:
    """One scan stacks an array, and another reads it back."""
    stacks: dict[Instruction, int] = {}
    for computation, instruction, count in program.running():
        if instruction.opcode == "dynamic-slice" and flow.is_scans_slice(instruction):
            for spot in flow.backwards(program.module, Spot(computation, instruction)):
                earlier = spot.instruction
                if earlier.opcode == "dynamic-update-slice" and flow.is_scans_slice(earlier):
                    stacks[earlier] = instruction.arrays[0].nbytes * (count or 0)
                    break
    return sum(nbytes * (1 if stack in returned else 2) for stack, nbytes in stacks.items())
