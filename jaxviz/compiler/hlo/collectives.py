"""Every collective of a module, array by array, with how often it runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxviz.compiler.hlo import flow, indices, shardings
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.groups import groups_of
from jaxviz.compiler.hlo.module import Computation, Instruction, UnreadableError, expecting
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Array, Where
from jaxviz.hardware.links import KINDS

_COMMUNICATES = re.compile(r"\b(replica_groups|source_target_pairs|channel_id)=")


@dataclass(eq=False)
class Transfer:
    """One array of a collective. XLA merges several into one instruction."""

    program: Program
    computation: Computation
    instruction: Instruction
    operand: int
    kind: str
    groups: np.ndarray
    array: Array  # The larger of the input and the output.
    count: int | None

    @property
    def input(self) -> Spot:
        return Spot(self.computation, self.instruction).operand(self.operand)

    @property
    def where(self) -> Where:
        return self.program.sources.nearest(self.computation, self.instruction)


def read(program: Program, devices: int) -> tuple[list[Transfer], list[str]]:
    """The transfers, and a description of each operation that could not be read."""
    found: list[Transfer] = []
    unread = [f"the line {line[:60]}…" for line in program.module.unparsed]
    if not program:
        return found, ["the module as a whole"]
    for computation, instruction, count in program.running():
        if not _communicates(instruction):
            continue
        try:
            with expecting("its operands"):
                kind = instruction.opcode.removesuffix("-start")
                if kind not in KINDS:
                    raise UnreadableError("a kind that is not modelled")
                groups = groups_of(instruction, devices)
                arrays = list(_arrays(computation, instruction, kind))
        except UnreadableError as error:
            source = program.sources.nearest(computation, instruction).source
            unread.append(f"{instruction.opcode} at {source or 'an unknown line'} ({error})")
            continue
        if len(groups) and groups.shape[1] > 1:  # Otherwise no device talks to another.
            for number, array in enumerate(arrays):
                found.append(
                    Transfer(program, computation, instruction, number, kind, groups, array, count)
                )
    return found, unread


def _communicates(instruction: Instruction) -> bool:
    opcode, rest = instruction.opcode, instruction.rest
    if opcode.endswith(("-done", "-update")) or "is_host_transfer=true" in rest:
        return False
    if opcode.startswith(KINDS):
        return True
    might = "channel_id" in rest or "replica_groups" in rest or "source_target_pairs" in rest
    return might and bool(_COMMUNICATES.search(instruction.attributes))


def _arrays(computation: Computation, instruction: Instruction, kind: str) -> Iterator[Array]:
    inputs = [computation[name].arrays[0] for name in instruction.operands]
    if kind == "all-gather":
        yield from instruction.arrays[-len(inputs) :]  # A start lists its inputs first.
    elif kind == "all-to-all" and len(inputs) > 1:  # One array, already cut into its pieces.
        yield Array(inputs[0].dtype, (len(inputs), *inputs[0].shape))
    else:
        yield from inputs


def is_scattered(reduction: Transfer, whole: Program) -> bool:
    """Whether each member of a group keeps a different, equal part of an all-reduce's result.

    Right after partitioning, XLA writes a reduce-scatter as such an all-reduce and a slice.
    """
    module, groups = reduction.program.module, reduction.groups
    uses = list(flow.uses(module, Spot(reduction.computation, reduction.instruction), flow.MOVES))
    if len(uses) != 1 or (cut := uses[0].user) is None or cut.opcode != "dynamic-slice":
        return False
    if reduction.array.size != cut.size * groups.shape[1]:
        return False
    computation = uses[0].spot.computation
    try:
        offsets = [indices.on_each_device(computation, x, groups.size) for x in cut.operands[1:]]
        return _differ(np.stack(offsets, axis=1), groups)
    except UnreadableError:  # A dump leaves out the numbers of a long table of offsets.
        is_psum = reduction.instruction.op_name.rpartition("/")[2].startswith("psum")
        if is_psum and cut.op_name.endswith("dynamic_slice"):
            return False  # The slice is the user's own, and no sharding tells of it.
        near = (reduction.instruction, cut, *computation.users[cut.name])
        origins = [whole.by_origin.get((x.op_name, x.frame)) for x in near]
        for spot, user, _ in flow.uses(module, Spot(computation, cut), flow.MOVES):
            if user is None and whole:  # The slice for a result has no name.
                origins.append(flow.results(whole.module)[spot.path[0] if spot.path else 0])
        texts = [x.sharding for x in origins if x and not x.type.startswith("(")]
        return any(_differ(shardings.shard_of_each_device(x, groups.size), groups) for x in texts)


def _differ(starts: np.ndarray, groups: np.ndarray) -> bool:
    """Whether no two members of a group have the same row."""
    parts = np.unique(starts, axis=0, return_inverse=True)[1].ravel()
    return bool(np.diff(np.sort(parts[groups])).all())
