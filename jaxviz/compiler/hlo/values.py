"""Every intermediate of the module before partitioning, with its global shape and sharding."""

import re
from collections.abc import Iterator
from functools import cache, partial

from jaxviz.compiler.hlo import scopes, shardings
from jaxviz.compiler.hlo.flow import is_plumbing
from jaxviz.compiler.hlo.module import Computation, Instruction, Module, UnreadableError
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Array, Value, Values
from jaxviz.placement.devices import DeviceMesh

_DRAWS = re.compile(r"jit\(_(uniform|randint|shuffle|threefry_random_bits\w*)\)|random_bits")
_MOST_KEYS = 2**16
_MAKES_NOTHING = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "opt-barrier"}
    | {"while", "call", "conditional", "after-all", "partition-id"}
)


def read(program: Program, mesh: DeviceMesh) -> tuple[Values, list[str]]:
    """The values in program order, and each form of sharding that could not be read."""
    describe = cache(partial(shardings.describe, mesh=mesh))
    found, unread = [], []
    module = program.module
    for computation, instruction in _in_order(module, module.computations[module.entry], set()):
        if not _is_written_by_the_user(instruction):
            continue
        place = program.sources.own(computation, instruction).place()
        if not place["stack"]:
            continue
        operation = scopes.operation(instruction.op_name)
        arrays = instruction.arrays
        each = instruction.element_shardings or [instruction.sharding] * len(arrays)
        for array, text in zip(arrays, each, strict=True):
            if array.dtype == "token" or (not array.shape and _is_index(array, instruction)):
                continue
            try:
                found.append(Value(operation, *describe(array, text), **place))
            except UnreadableError as error:
                unread.append(f"values with {error}")
    return Values.of(found), list(dict.fromkeys(unread))


def whole_random(program: Program) -> set[str]:
    """The lines that draw random bits in two halves, as threefry does if not partitionable."""
    lines = set()
    for computation, instruction in program.module:
        if instruction.opcode == "concatenate" and instruction.result.startswith("u32"):
            is_large = instruction.size > _MOST_KEYS
            if is_large and _DRAWS.search(program.sources.name(computation, instruction)):
                lines.add(program.sources.own(computation, instruction).source)
    return lines


def _in_order(
    module: Module, computation: Computation, seen: set[str]
) -> Iterator[tuple[Computation, Instruction]]:
    """A loop's body stands where the loop does. Conditions and reducers are left out."""
    for instruction in computation:
        if instruction.opcode in ("while", "call", "conditional"):
            for name in instruction.callees:
                if name not in seen and name != instruction.callee("condition"):
                    seen.add(name)
                    yield from _in_order(module, module.computations[name], seen)
        yield computation, instruction


def _is_written_by_the_user(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    if opcode in _MAKES_NOTHING or not instruction.op_name or is_plumbing(instruction):
        return False
    operation = scopes.operation(instruction.op_name)
    if opcode == "copy":  # Others are XLA's own.
        return operation in ("sharding_constraint", "reshard", "device_put", "copy")
    if opcode == "broadcast":  # Others stretch an operand to the shape of the result.
        return operation == "broadcast_in_dim"
    return "SPMDFullToShardShape" not in instruction.rest


def _is_index(scalar: Array, instruction: Instruction) -> bool:
    """Loops count and slice with scalars that nobody wrote."""
    return "while/" in instruction.op_name and scalar.dtype[0] in "sup"
