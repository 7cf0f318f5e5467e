"""Which instructions lie between two matmuls, so that a device's arithmetic waits for them.

A weight's gather has no matmul before it, and a gradient's reduction none after it. A scheduler
can move those under other work. An activation's collective has both.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from jaxviz.compiler.hlo import flops
from jaxviz.compiler.hlo.module import Computation, Instruction, Module

# An instruction's result, or one element of its tuple. A nested tuple counts as one element.
Node = tuple[Instruction, int | None]
Edge = tuple[Node, Node]


def between_matmuls(module: Module) -> set[Instruction]:
    later: defaultdict[Node, list[Node]] = defaultdict(list)
    earlier: defaultdict[Node, list[Node]] = defaultdict(list)
    matmuls = []
    for computation, instruction in module:
        if flops.of(computation, instruction):
            matmuls += _nodes(instruction)
        for source, target in _edges(module, computation, instruction):
            later[source].append(target)
            earlier[target].append(source)
    return {node[0] for node in _reached(matmuls, later) & _reached(matmuls, earlier)}


def _reached(starts: Iterable[Node], following: Mapping[Node, list[Node]]) -> set[Node]:
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        for node in following.get(waiting.pop(), ()):
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen


def _nodes(instruction: Instruction) -> list[Node]:
    if not instruction.result.startswith("("):
        return [(instruction, None)]
    return [(instruction, index) for index in range(len(instruction.elements))]


def _edges(module: Module, computation: Computation, instruction: Instruction) -> Iterator[Edge]:
    opcode = instruction.opcode
    if opcode in ("parameter", "constant"):
        return
    operands = [computation[name] for name in instruction.operands]
    for operand in operands:
        if operand.name not in computation.instructions:  # An element that is written in place.
            yield from _edges(module, computation, operand)
    if opcode == "get-tuple-element":
        yield from (((operands[0], instruction.number("index")), x) for x in _nodes(instruction))
    elif opcode == "tuple":
        for index, operand in enumerate(operands):
            yield from ((x, (instruction, index)) for x in _nodes(operand))
    elif opcode in ("opt-barrier", "copy"):
        yield from _alike(operands[0], instruction)
    elif opcode == "while":
        body = module.computations[instruction.callee("body")]
        yield from _through(body, operands, instruction)
        yield from _alike(body[body.root], body.parameters["0"])
    elif opcode in ("call", "fusion"):
        yield from _through(module.computations[instruction.callees[0]], operands, instruction)
    elif opcode == "conditional":
        for name, operand in zip(instruction.callees, operands[1:], strict=False):
            yield from _through(module.computations[name], [operand], instruction)
    else:  # Every result needs every operand.
        yield from ((x, (instruction, None)) for operand in operands for x in _nodes(operand))
        yield from (((instruction, None), x) for x in _nodes(instruction))


def _through(callee: Computation, operands: list[Instruction], call: Instruction) -> Iterator[Edge]:
    for number, operand in enumerate(operands):
        yield from _alike(operand, callee.parameters[str(number)])
    yield from _alike(callee[callee.root], call)


def _alike(source: Instruction, target: Instruction) -> Iterator[Edge]:
    return zip(_nodes(source), _nodes(target), strict=False)
