"""The text of an HLO module as computations and instructions."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ",": 0, ")": -1, "]": -1, "}": -1}


class UnreadableError(Exception):
    """A form of HLO that this package does not know."""


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return -(-math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Instruction:
    name: str
    result: str
    opcode: str
    inside: str  # What stands between the opcode's brackets.
    rest: str

    @cached_property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.#-]+)", self.inside)

    @cached_property
    def attributes(self) -> str:
        """`rest` without its strings, in which a user's names could pass for attributes."""
        return _STRING.sub('""', self.rest)

    @property
    def arrays(self) -> list[Array]:
        found = _ARRAY.findall(self.result)
        if len(found) != self.result.count("["):
            raise UnreadableError(f"the shape {self.result}")
        return [Array(dtype, tuple(integers(shape))) for dtype, shape in found]

    def number(self, attribute: str) -> int | None:
        found = re.search(rf"\b{attribute}=(\d+)", self.attributes)
        return int(found[1]) if found else None

    def callee(self, attribute: str) -> str:
        found = re.search(rf"\b{attribute}=%([\w.-]+)", self.attributes)
        return found[1] if found else ""


@dataclass
class Computation:
    instructions: dict[str, Instruction] = field(default_factory=dict)
    root: str = ""

    def __getitem__(self, name: str) -> Instruction:
        """Newer versions of XLA write an element of a tuple in place, as `name#index`."""
        whole, is_element, index = name.rpartition("#")
        if not is_element:
            if name not in self.instructions:
                raise UnreadableError(f"the operand {name}")
            return self.instructions[name]
        result = _elements(self[whole].result)[int(index)]
        return Instruction(name, result, "get-tuple-element", f"%{whole}", f", index={index}")

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        users = defaultdict(list)
        for instruction in self.instructions.values():
            for operand in dict.fromkeys(instruction.operands):
                users[operand.partition("#")[0]].append(instruction)
        return users


@dataclass
class Module:
    computations: dict[str, Computation] = field(default_factory=dict)
    entry: str = ""
    tables: defaultdict[str, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    unparsed: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> "Module":
        module, computation, table = cls(), None, ""
        for line in text.split("\n"):
            if computation is not None:
                if found := _INSTRUCTION.fullmatch(line):
                    is_root, name, *parts = found.groups("")
                    computation.instructions[name] = Instruction(name, *parts)
                    if is_root:
                        computation.root = name
                elif line.startswith("}"):
                    computation = None
                elif line.lstrip().startswith(("%", "ROOT")):
                    module.unparsed.append(line.strip())
            elif found := _COMPUTATION.fullmatch(line):
                computation = module.computations[found[2]] = Computation()
                if found[1]:
                    module.entry = found[2]
            elif found := re.fullmatch(r"(\d+) (.*)", line):
                module.tables[table][int(found[1])] = found[2]
            elif line.isalpha():
                table = line
        return module


def integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"-?\d+", text)))


def _elements(tuple_type: str) -> list[str]:
    elements, depth, start = [], 0, 1
    for mark in re.finditer(r"[()\[\]{},]", tuple_type):
        depth += _DEPTH_CHANGE[mark[0]]
        if depth == 0 or (depth == 1 and mark[0] == ","):
            elements.append(re.sub(r"/\*.*?\*/", "", tuple_type[start : mark.start()]).strip())
            start = mark.end()
    return elements
