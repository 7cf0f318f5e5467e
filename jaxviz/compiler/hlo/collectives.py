"""Every collective of a partitioned module, with how often it runs."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from jaxviz.compiler.hlo import indices
from jaxviz.compiler.hlo.groups import extents, groups_of
from jaxviz.compiler.hlo.module import Array, Computation, Instruction, Module, UnreadableError
from jaxviz.compiler.hlo.sources import source_of
from jaxviz.hardware import timing
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh

KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_UNKNOWN = math.nan  # A count that the data decides. It carries through sums and products.
_COMMUNICATES = re.compile(r"\b(replica_groups|source_target_pairs|channel_id)=")


@dataclass(frozen=True)
class Collective:
    """One communicating operation of a compiled step.

    Attributes:
        kind: "all-gather", "all-reduce", "reduce-scatter", "all-to-all" or "collective-permute".
        axes: The mesh axes along which its devices differ.
        bytes: The larger of its input and its output on one device, for one execution.
        count: Executions in one call of the step, or None if that depends on the data.
        seconds: A lower-bound estimate for one execution, or None without the link speeds.
        source: The "file:line" that it comes from. Empty where XLA kept none.

    Example:
        >>> plan = jv.Plan({"data": 8}, {"x": P("data")})
        >>> jv.dry_run(lambda x: x.sum(), np.ones(64, "float32"), plan=plan).collectives[0]
        Collective(kind='all-reduce', axes=('data',), bytes=4, count=1, ...)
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
        """Its bytes in one call of the step. An unknown count is taken as 1."""
        return self.bytes * (self.count or 1)

    @property
    def total_seconds(self) -> float:
        """Its time in one call of the step. An unknown count is taken as 1."""
        return (self.seconds or 0) * (self.count or 1)


def read(
    text: str, mesh: DeviceMesh, hardware: Hardware | None, *, is_final: bool
) -> tuple[list[Collective], list[str]]:
    """The collectives, and a description of each operation that could not be read."""
    module = Module.parse(text)
    found: list[Collective] = []
    unread = [f"the line {line[:60]}…" for line in module.unparsed]
    if not module.entry:
        return found, ["the module as a whole"]
    runs = _runs(module)
    for name, computation in module.computations.items():
        count = None if math.isnan(runs[name]) else int(runs[name])
        for instruction in computation.instructions.values():
            if count == 0 or not _communicates(instruction):
                continue
            source, code = source_of(module, computation, instruction)
            try:
                collective = _collective(computation, instruction, mesh, hardware, is_final)
            except UnreadableError as error:
                unread.append(f"{instruction.opcode} at {source or 'an unknown line'} ({error})")
                continue
            if collective:
                found.append(replace(collective, count=count, source=source, code=code))
    return found, unread


def _communicates(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    if opcode.endswith(("-done", "-update")) or "is_host_transfer=true" in instruction.rest:
        return False
    return opcode.startswith(KINDS) or bool(_COMMUNICATES.search(instruction.attributes))


def _runs(module: Module) -> dict[str, float]:
    """How often one call runs each computation. A caller is printed after what it calls."""
    runs: dict[str, float] = {module.entry: 1}
    for name, computation in reversed(module.computations.items()):
        own = runs.setdefault(name, _UNKNOWN)
        for instruction in computation.instructions.values():
            for callee, each in _calls(module, computation, instruction):
                runs[callee] = runs.get(callee, 0) + (0 if 0 in (own, each) else own * each)
    return runs


def _calls(
    module: Module, caller: Computation, instruction: Instruction
) -> Iterator[tuple[str, float]]:
    """Each computation that one execution of the instruction runs, and how often."""
    if "%" not in instruction.rest or instruction.opcode.endswith(("-done", "-update")):
        return
    if instruction.opcode == "while":
        try:
            trips: float = indices.trip_count(module, caller, instruction)
        except UnreadableError:
            trips = _UNKNOWN
        yield instruction.callee("body"), trips
        yield instruction.callee("condition"), trips + 1
        return
    runs_once = instruction.opcode in ("call", "fusion") or instruction.opcode.endswith("-start")
    for name in re.findall(r"%([\w.-]+)", instruction.attributes):
        if name in module.computations:
            yield name, 1 if runs_once else _UNKNOWN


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

    Right after partitioning, XLA writes a reduce-scatter as such an all-reduce and a slice.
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
    except UnreadableError:  # XLA leaves out the numbers of a long table of offsets.
        return whole == part * groups.shape[1] and 'dynamic_slice"' not in value.rest
    parts = np.unique(np.stack(starts, axis=1), axis=0, return_inverse=True)[1].ravel()
    return whole == part * groups.shape[1] and bool(np.diff(np.sort(parts[groups])).all())
