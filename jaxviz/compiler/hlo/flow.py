"""Following an array backwards and forwards, through tuples, calls, fusions and loops."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from jaxviz.compiler.hlo.module import Computation, Instruction, Module

MOVES = frozenset({"copy", "bitcast", "reshape", "transpose", "convert", "bitcast-convert"})
MATMULS = frozenset({"dot", "convolution", "ragged-dot", "scaled-dot"})
_ELEMENTWISE = frozenset({"add", "subtract", "multiply", "divide", "negate", "select", "clamp"})
_CALLS = ("fusion", "call", "async-start")
_FURTHEST = 96


class Spot(NamedTuple):
    """An instruction's result, or with `path` one element of its tuple."""

    computation: Computation
    instruction: Instruction
    path: tuple[int, ...] = ()

    def operand(self, number: int, path: tuple[int, ...] = ()) -> "Spot":
        return Spot(self.computation, self.computation[self.instruction.operands[number]], path)


def backwards(module: Module, spot: Spot) -> Iterator[Spot]:
    """`spot`, then each earlier place of the same data. It ends at what computed that data."""
    for _ in range(_FURTHEST):
        yield spot
        if (earlier := _earlier(module, spot)) is None:
            return
        spot = earlier


def _earlier(module: Module, spot: Spot) -> Spot | None:
    computation, instruction, path = spot
    opcode = instruction.opcode
    if opcode == "get-tuple-element":
        return spot.operand(0, (instruction.number("index") or 0, *path))
    if opcode == "tuple" and path:
        return spot.operand(path[0], path[1:])
    if opcode in MOVES or opcode in ("opt-barrier", "slice", "dynamic-slice"):
        return spot.operand(0, path)
    if opcode == "dynamic-update-slice":
        return spot.operand(1)
    if opcode in ("fusion", "call", "conditional"):
        return _root(module.computations[instruction.callees[-1]], path)
    if opcode == "while":
        root = _root(module.computations[instruction.callee("body")], path)
        return spot.operand(0, path) if _is_passed_on(root) else root
    if opcode == "parameter" and computation.name in module.callers:
        caller = Spot(*module.callers[computation.name], path)
        if caller.instruction.opcode == "while":
            return caller
        if caller.instruction.opcode in _CALLS:
            return caller.operand(int(instruction.inside), path)
    return None


def _root(computation: Computation, path: tuple[int, ...]) -> Spot:
    return Spot(computation, computation[computation.root], path)


def _is_passed_on(root: Spot) -> bool:
    """Whether a loop's body returns this element of its state unchanged."""
    if root.instruction.opcode != "tuple" or not root.path:
        return False
    value = root.operand(root.path[0])
    if value.instruction.opcode == "copy":
        value = value.operand(0)
    if value.instruction.opcode != "get-tuple-element":
        return False
    is_state = value.operand(0).instruction.opcode == "parameter"
    return is_state and value.instruction.number("index") == root.path[0]


def parameter_behind(module: Module, spot: Spot) -> int | None:
    """The number of the program's parameter that this is a slice, cast or scaled copy of."""
    for _ in range(_FURTHEST // 8):
        *_, spot = backwards(module, spot)
        computation, instruction, _ = spot
        if instruction.opcode == "parameter" and computation.name == module.entry:
            return int(instruction.inside)
        inputs = [x for x in map(computation.__getitem__, instruction.operands) if _is_data(x)]
        is_light = instruction.opcode in _ELEMENTWISE or instruction.opcode.startswith(
            ("all-gather", "all-to-all", "collective-permute")
        )
        if not is_light or len(inputs) != 1:
            break
        spot = Spot(computation, inputs[0])
    return None


def _is_data(instruction: Instruction) -> bool:
    return instruction.opcode not in ("broadcast", "constant")


def consumers(module: Module, start: Spot) -> set[str]:
    """The opcodes that do real work on an array, and "result" if the program returns it."""
    found = set()
    waiting = deque([start])
    for _ in range(_FURTHEST):
        if not waiting:
            break
        spot = waiting.popleft()
        computation, instruction, path = spot
        if instruction.name == computation.root:
            if computation.name == module.entry:
                found.add("result")
            elif (caller := module.callers[computation.name])[1].opcode in _CALLS:
                waiting.append(Spot(*caller, path))
        for user in computation.users[instruction.name]:
            if (later := _later(module, spot, user)) is None:
                found.add(user.opcode)
            else:
                waiting += later
    return found


def _later(module: Module, spot: Spot, user: Instruction) -> list[Spot] | None:
    """Where `user` passes the array on to, or None if it does real work on it."""
    computation, instruction, path = spot
    opcode, number = user.opcode, user.operands.index(instruction.name)
    if opcode == "get-tuple-element":
        is_this_one = not path or user.number("index") == path[0]
        return [Spot(computation, user, path[1:])] if is_this_one else []
    if opcode == "tuple":
        return [Spot(computation, user, (number, *path))]
    if opcode == "while" or opcode in _CALLS:
        callee = module.computations[user.callee("body") or user.callees[0]]
        return [Spot(callee, callee.parameters[str(number)], path)]
    passes_on = opcode in ("opt-barrier", "slice", "pad", "concatenate", "broadcast", "all-gather")
    if passes_on or opcode in MOVES or opcode in _ELEMENTWISE or opcode.endswith("-done"):
        return [Spot(computation, user, path)]
    return None
