"""The integer arithmetic of a module: how often a loop runs, and where each device slices."""

import re
from collections.abc import Callable

import numpy as np

from jaxviz.compiler.hlo.module import Computation, Instruction, Module, UnreadableError, integers

_UNCHANGED = ("copy", "reshape", "convert", "bitcast")
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.floor_divide,
    "remainder": np.remainder,
    "and": np.bitwise_and,
    "shift-right-logical": np.right_shift,
}


def on_each_device(computation: Computation, name: str, devices: int) -> np.ndarray:
    """The value on each device of an integer that depends only on constants and the device id."""
    instruction = _origin(computation, name)
    operands = instruction.operands
    if instruction.opcode == "partition-id":
        return np.arange(devices)
    if instruction.opcode == "dynamic-slice" and len(operands) == 2:
        table = _constant(_origin(computation, operands[0]))
        return table.take(on_each_device(computation, operands[1], devices), mode="clip")
    if instruction.opcode in _ARITHMETIC:
        values = (on_each_device(computation, operand, devices) for operand in operands)
        return _ARITHMETIC[instruction.opcode](*values)
    return np.full(devices, _scalar(instruction))


def trip_count(module: Module, caller: Computation, loop: Instruction) -> int:
    """How often a loop runs. XLA states it after optimising; before that, its counter tells."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
        return int(known[1])
    condition, body = (module.computations[loop.callee(part)] for part in ("condition", "body"))
    test = _origin(condition, condition.root)
    direction = re.search(r"direction=(LT|LE|GT|GE)", test.attributes)
    if test.opcode != "compare" or direction is None:
        raise UnreadableError("the condition")

    def element(computation: Computation, whole: str, slot: int) -> Instruction:
        packed = _origin(computation, whole)
        if packed.opcode != "tuple":
            raise UnreadableError("the loop's state")
        return _origin(computation, packed.operands[slot])

    def start_and_step(name: str) -> tuple[int, int]:
        value = _origin(condition, name)
        if (slot := _slot(condition, value)) is None:
            return _scalar(value), 0
        start = _scalar(element(caller, loop.operands[0], slot))
        update = element(body, body.root, slot)
        if _slot(body, update) == slot:
            return start, 0
        sign = {"add": 1, "subtract": -1}.get(update.opcode)
        if sign is None or _slot(body, _origin(body, update.operands[0])) != slot:
            raise UnreadableError("the counter")
        return start, sign * _scalar(_origin(body, update.operands[1]))

    sides = test.operands if direction[1].startswith("L") else test.operands[::-1]
    (low, rise), (high, retreat) = map(start_and_step, sides)
    if rise <= retreat:
        raise UnreadableError("a loop that does not end")
    if direction[1].endswith("E"):  # The bound itself is included.
        high += 1
    return len(range(low, high, rise - retreat))


def _origin(computation: Computation, name: str) -> Instruction:
    instruction = computation[name]
    if instruction.opcode in _UNCHANGED:
        return _origin(computation, instruction.operands[0])
    return instruction


def _slot(computation: Computation, instruction: Instruction) -> int | None:
    """Which element of the loop's state this is, if it is one."""
    if instruction.opcode != "get-tuple-element":
        return None
    is_state = _origin(computation, instruction.operands[0]).opcode == "parameter"
    return instruction.number("index") if is_state else None


def _constant(instruction: Instruction) -> np.ndarray:
    values = integers(instruction.inside)
    if instruction.opcode != "constant" or instruction.result[0] not in "su" or not values:
        raise UnreadableError("a value that is no integer constant")
    return np.array(values)


def _scalar(instruction: Instruction) -> int:
    values = _constant(instruction)
    if len(values) != 1:
        raise UnreadableError("a constant that is no scalar")
    return int(values[0])
