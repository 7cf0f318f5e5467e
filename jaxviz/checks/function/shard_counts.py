"""Where a `shard_map` holds the number or the size of its shards as a constant."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from jaxviz._jax_internals.jaxprs import (
    DRAWS,
    SHARD_SUMS,
    Literal,
    equations,
    manual_axes,
    shard_maps,
    source_of,
)
from jaxviz.checks.function import calls

_REARRANGEMENTS = {"convert_element_type", "pvary", "broadcast_in_dim", "reshape", "transpose"}


class Scaling(NamedTuple):
    """A multiplication or division by a constant. Its derivative has the same source."""

    source: str
    divisor: float


def scaling(eqn: Any) -> Scaling | None:
    """How an equation scales a variable, if it does so by a real constant."""
    name, constants = eqn.primitive.name, [x for x in eqn.invars if isinstance(x, Literal)]
    if name not in ("mul", "div") or len(constants) != 1 or np.ndim(constants[0].val):
        return None
    value = complex(constants[0].val).real
    if name == "mul" and value:
        return Scaling(source_of(eqn), float(f"{1 / value:.6g}"))
    return Scaling(source_of(eqn), value) if constants[0] is eqn.invars[1] else None


def draws_per_shard(trace: calls.Trace) -> bool:
    """Whether a `shard_map` draws random numbers, which then depend on the number of shards."""
    for shard_map in shard_maps(trace.jaxpr):
        if any(eqn.primitive.name in DRAWS for eqn in equations(shard_map.params["jaxpr"])):
            return True
    return False


def fixed_divisions(written: calls.Trace, whole: calls.Trace) -> frozenset[Scaling]:
    """Where a function finishes a mean over shards by dividing by their number, as a constant."""
    sizes = [manual_axes(eqn.params).values() for eqn in shard_maps(written.jaxpr)]
    counts = {count for group in sizes for count in (*group, math.prod(group))} - {1}
    divisions = set()
    for found, before, after in _fixed_scalings(written, whole):
        # Right after a local sum it is a local mean, and after nothing it is JAX's own.
        is_mean = before in {*SHARD_SUMS, "shard_map", "div"} or after & SHARD_SUMS
        if is_mean and found.divisor in counts and before not in ("reduce_sum", None):
            divisions.add(found)
    return frozenset(divisions)


def fixed_shards(written: calls.Trace, whole: calls.Trace) -> str | None:
    """How a function assumes the size of a shard, if it does so and traces all the same."""
    if sources := _slices(whole) - _slices(written):  # As a stage unwraps its weights with w[0].
        return f"{min(sources)} takes all of a shard, but a part of the whole array"
    lengths = set()
    for eqn in shard_maps(written.jaxpr):
        for array, shard in zip(eqn.invars, eqn.params["jaxpr"].invars, strict=True):
            sides = zip(array.aval.shape, shard.aval.shape, strict=True)
            lengths |= {part for length, part in sides if part != length}
    for found, before, after in _fixed_scalings(written, whole):
        if before == "axis_index":
            return f"{found.source} multiplies axis_index by a fixed number"
        if before == "reduce_sum" and after & SHARD_SUMS and found.divisor in lengths:
            return f"{found.source} divides by the length of a shard, as a fixed number"
    return None


def _fixed_scalings(
    written: calls.Trace, whole: calls.Trace
) -> list[tuple[Scaling, str | None, set[str]]]:
    """Each scaling that both traces have, with the operation that feeds it and those it feeds."""
    kept = {scaling(eqn) for eqn in equations(whole.jaxpr)}
    makers: dict[Any, str | None] = {}
    users: dict[Any, set[str]] = defaultdict(set)
    constants: dict[Any, Literal] = {}
    scaled = []
    for eqn in equations(written.jaxpr):
        name = eqn.primitive.name
        atoms = [x if isinstance(x, Literal) else constants.get(x, x) for x in eqn.invars]
        variables = [atom for atom in atoms if not isinstance(atom, Literal)]
        if name in ("pvary", "convert_element_type") and not variables:
            constants[eqn.outvars[0]] = atoms[0]
        for variable in variables:
            users[variable].add(name)
        before = makers.get(variables[0]) if variables else None
        makers |= dict.fromkeys(eqn.outvars, before if name in _REARRANGEMENTS else name)
        if (found := scaling(eqn.replace(invars=atoms))) and found in kept:
            scaled.append((found, before, users[eqn.outvars[0]]))
    return scaled


def _slices(trace: calls.Trace) -> set[str]:
    """The lines that take a part of an array."""
    sources = set()
    for eqn in equations(trace.jaxpr):
        is_slice = eqn.primitive.name in ("slice", "dynamic_slice")
        if is_slice and eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape:
            sources.add(source_of(eqn))
    return sources
