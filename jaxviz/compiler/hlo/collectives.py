"""Every collective of a partitioned module, with how often it runs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from jaxviz.compiler.hlo import indices
from jaxviz.compiler.hlo.groups import extents, groups_of
from jaxviz.compiler.hlo.module import (
    Array,
    Computation,
    Instruction,
    Module,
    UnreadableError,
    parse,
)
from jaxviz.compiler.hlo.sources import source_of
from jaxviz.hardware import timing
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh

KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_COMMUNICATES = re.compile(r"\b(replica_groups|source_target_pairs|channel_id)=")


@dataclass(frozen=True)
class Collective:
    """One communicating operation of a compiled step.

    `bytes` is the larger of its input and output on one device, and `seconds` a lower-bound
    estimate, both for one execution. `count` is executions per call, or None where the data
    decides it. `source` is "file:line", and empty where XLA kept none.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    count: int | None
    seconds: float | None
    source: str
    code: str = field(default="", repr=False, compare=False)
    arrays: tuple[Array, ...] = field(default=(), repr=False, compare=False)

    @property
    def total_bytes(self) -> int:
        """An unknown count stands for one execution here, and is marked wherever it shows."""
        return self.bytes * (self.count or 1)

    @property
    def total_seconds(self) -> float:
        return (self.seconds or 0) * (self.count or 1)


def read(
    text: str, mesh: DeviceMesh, hardware: Hardware | None, *, is_final: bool
) -> tuple[list[Collective], list[str]]:
    """The collectives, and a description of each operation that could not be read."""
    module = parse(text)
    found: list[Collective] = []
    unread = [f"the line {line[:60]}…" for line in module.unparsed]
    if not module.entry:
        return found, ["the module as a whole"]
    for name, runs in _runs(module).items():
        computation = module.computations[name]
        for instruction in computation.instructions.values():
            if runs == 0 or not _communicates(instruction):
                continue
            source, code = source_of(module, computation, instruction)
            try:
                collective = _collective(computation, instruction, mesh, hardware, is_final)
            except UnreadableError as error:
                unread.append(f"{instruction.opcode} at {source or 'an unknown line'} ({error})")
                continue
            if collective:
                found.append(replace(collective, count=runs, source=source, code=code))
    return found, unread


def _communicates(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    if opcode.endswith(("-done", "-update")) or "is_host_transfer=true" in instruction.rest:
        return False
    return opcode.startswith(KINDS) or bool(_COMMUNICATES.search(instruction.attributes))


def _runs(module: Module) -> dict[str, int | None]:
    """How often one call runs each computation. A caller is printed after what it calls."""
    runs: dict[str, int | None] = {module.entry: 1}
    for name, computation in reversed(module.computations.items()):
        own = runs.setdefault(name, None)
        for instruction in computation.instructions.values():
            for callee, each in _calls(module, computation, instruction):
                earlier = runs.get(callee, 0)
                more = (
                    0 if 0 in (own, each) else None if own is None or each is None else own * each
                )
                runs[callee] = None if earlier is None or more is None else earlier + more
    return {name: runs[name] for name in module.computations}


def _calls(
    module: Module, caller: Computation, instruction: Instruction
) -> Iterator[tuple[str, int | None]]:
    if "%" not in instruction.rest or instruction.opcode.endswith(("-done", "-update")):
        return
    if instruction.opcode == "while":
        trips = indices.trip_count(module, caller, instruction)
        yield instruction.callee("body"), trips
        yield instruction.callee("condition"), None if trips is None else trips + 1
        return
    runs_once = instruction.opcode in ("call", "fusion") or instruction.opcode.endswith("-start")
    for name in re.findall(r"%([\w.-]+)", instruction.attributes):
        if name in module.computations:
            yield name, 1 if runs_once else None


def _collective(
    computation: Computation,
    instruction: Instruction,
    mesh: DeviceMesh,
    hardware: Hardware | None,
    is_final: bool,
) -> Collective | None:
    """None for an operation in which no device talks to another."""
    kind = instruction.opcode.removesuffix("-start")
    if kind not in KINDS:
        raise UnreadableError("a kind that is not modelled")
    groups = groups_of(instruction, mesh.size)
    if not len(groups) or groups.shape[1] == 1:
        return None
    arrays = [array for name in instruction.operands for array in computation[name].arrays]
    if kind == "all-gather":
        arrays = instruction.arrays[-len(arrays) :]  # A start lists its inputs first.
    if kind == "all-reduce" and not is_final and _is_scattered(computation, instruction, groups):
        kind = "reduce-scatter"
    nbytes = sum(array.nbytes for array in arrays)
    spans = extents(groups, mesh.sizes)
    seconds = timing.seconds(kind, nbytes, groups, spans.values(), mesh.size, hardware)
    return Collective(kind, tuple(spans), nbytes, 1, seconds, "", arrays=tuple(arrays))


def _is_scattered(computation: Computation, reduction: Instruction, groups: np.ndarray) -> bool:
    """Whether each member of a group keeps a different, equal part of an all-reduce's result.

    That is how a reduce-scatter is written straight after partitioning.
    """
    value = reduction
    while len(users := computation.users[value.name]) == 1:
        value = users[0]
        if value.opcode not in ("reshape", "copy"):
            break
    if len(users) != 1 or value.opcode != "dynamic-slice":
        return False
    whole, part = (math.prod(x.arrays[0].shape) for x in (reduction, value))
    try:
        starts = [indices.on_each_device(computation, x, groups.size) for x in value.operands[1:]]
    except UnreadableError:
        return False
    parts = np.unique(np.stack(starts, axis=1), axis=0, return_inverse=True)[1].ravel()
    return whole == part * groups.shape[1] and bool(np.diff(np.sort(parts[groups])).all())
