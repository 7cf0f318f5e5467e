"""A module with what every reader needs: how often each part runs, and where it comes from."""

import math
from collections.abc import Iterator
from functools import cached_property

from jaxviz.compiler.hlo import indices
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.module import Computation, Instruction, Module, UnreadableError, expecting
from jaxviz.compiler.hlo.sources import Sources

_UNKNOWN = math.nan  # A count that the data decides. It carries through sums and products.


class Program:
    def __init__(self, text: str, files: dict[str, str]) -> None:
        self.module = Module.parse(text)
        self.sources = Sources(self.module, files)

    def __bool__(self) -> bool:
        return bool(self.module.entry)

    def running(self) -> Iterator[tuple[Computation, Instruction, int | None]]:
        """Each instruction that runs, and how often in one call. None if the data decides."""
        for name, computation in self.module.computations.items():
            if (count := self.count(name)) != 0:
                for instruction in computation:
                    yield computation, instruction, count

    @cached_property
    def by_origin(self) -> dict[tuple[str, int], Spot]:
        """By name and frame, which the partitioner copies to the collectives that it puts in."""
        return {
            (x.op_name, x.frame): Spot(computation, x) for computation, x in self.module if x.frame
        }

    def count(self, computation: str) -> int | None:
        runs = self._runs[computation]
        return int(runs) if math.isfinite(runs) else None

    @cached_property
    def _runs(self) -> dict[str, float]:
        """A caller is printed after what it calls."""
        runs: dict[str, float] = {self.module.entry: 1}
        for name, computation in reversed(self.module.computations.items()):
            own = runs.setdefault(name, _UNKNOWN)
            for instruction in computation:
                for callee, each in self._calls(computation, instruction):
                    runs[callee] = runs.get(callee, 0) + (0 if 0 in (own, each) else own * each)
        return runs

    def _calls(self, caller: Computation, instruction: Instruction) -> list[tuple[str, float]]:
        """Each computation that one execution of the instruction runs, and how often."""
        opcode = instruction.opcode
        if opcode != "while":
            runs_once = opcode in ("call", "fusion") or opcode.endswith("-start")
            return [(name, 1 if runs_once else _UNKNOWN) for name in instruction.callees]
        try:
            with expecting("the loop"):
                trips: float = indices.trip_count(self.module, caller, instruction)
        except UnreadableError:
            trips = _UNKNOWN
        return [(instruction.callee("body"), trips), (instruction.callee("condition"), trips + 1)]
