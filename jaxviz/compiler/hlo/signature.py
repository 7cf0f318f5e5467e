"""What goes into a program and what comes out, and which of the two share memory."""

import re
from collections.abc import Collection, Sequence

from jaxviz.compiler.evidence import Result
from jaxviz.compiler.hlo import flow
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.module import Module
from jaxviz.compiler.hlo.program import Program

_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}")
_DONOR = re.compile(r"\((\d+), \{\}")


def aliases(module: Module) -> dict[int, int]:
    """For each result that reuses a parameter's memory, the number of that parameter."""
    return {int(result or 0): int(number) for result, number in _ALIAS.findall(module.header)}


def donated(module: Module) -> set[int]:
    return set(map(int, _DONOR.findall(module.header)))


def parameters(module: Module) -> list[Spot]:
    entry = module.computations[module.entry]
    return [Spot(entry, entry.parameters[str(number)]) for number in range(len(entry.parameters))]


def results(program: Program, aliased: Collection[int]) -> list[Result]:
    found = []
    for number, spot in enumerate(flow.results(program.module)):
        computation, maker, _ = program.sources.maker(spot)
        where = program.sources.nearest(computation, maker)
        found.append(Result(spot.array, where, number in aliased))
    return found


def updates(module: Module, parameter: Spot, among: Sequence[Result]) -> list[Result]:
    """The results that a parameter reaches by arithmetic on each element."""
    spots = [use.spot for use in flow.uses(module, parameter) if use.user is None]
    return [among[spot.path[0] if spot.path else 0] for spot in spots]
