"""Where the array of an all-gather comes from, and what needs it whole."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from jaxviz.compiler.evidence import Gather
from jaxviz.compiler.hlo import flops, flow, scopes, shardings
from jaxviz.compiler.hlo.collectives import Transfer
from jaxviz.compiler.hlo.flow import Spot, Use
from jaxviz.compiler.hlo.module import Instruction
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Collective
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entries, entry_of, trimmed, used_axes, ways

_SMALLEST = 8 * 2**20
_NEED_ALL = ("fft", "sort", "topk", "cholesky", "triangular-solve", "reduce-window", "custom-call")
_KERNEL = re.compile(r"pallas_call|tpu_custom_call|ragged_|dot_product_attention")
_RESHARDING = ("slice", "dynamic-slice", "all-to-all", "collective-permute")


def read(
    collectives: Mapping[Transfer, Collective],
    whole: Program,
    mesh: DeviceMesh,
    paths: Sequence[str],
) -> Iterator[Gather]:
    """The large ones that the user did not write. `paths` names the program's parameters."""
    for transfer, collective in collectives.items():
        module, instruction = transfer.program.module, transfer.instruction
        if collective.kind != "all-gather" or collective.bytes < _SMALLEST:
            continue
        if scopes.operation(instruction.op_name).startswith("all_gather"):
            continue
        path: tuple[int, ...] = (transfer.operand,) if len(instruction.operands) > 1 else ()
        if instruction.opcode.endswith("-start"):
            path = (1, *path)
        uses = list(flow.uses(module, Spot(transfer.computation, instruction, path)))
        users = [use.user for use in uses if use.user and not _combines(use)]
        partner = max((_partner(use) for use in uses if _combines(use)), default=0)
        number = flow.parameter_behind(module, transfer.input)
        yield Gather(
            collective,
            origin="" if number is None else paths[number],
            spec=_spec(transfer, collective.axes, whole, mesh),
            unpartitioned=next((_name(x) for x in users if x.opcode in _NEED_ALL), ""),
            is_used=any(user.opcode not in _RESHARDING for user in users),
            is_resharded=any(user.opcode in _RESHARDING for user in users),
            partner=partner * transfer.groups.shape[1],
            is_returned=any(use.user is None for use in uses),
            is_scanned=any(use.sliced for use in uses),
        )


def _combines(use: Use) -> bool:
    """Whether it meets another array, of which XLA could have gathered the one or the other."""
    if use.user is None:
        return False
    if use.user.opcode == "gather":  # The indices are no alternative to the table.
        return use.user.operands[0] != use.spot.instruction.name
    if use.user.opcode == "scatter" or _KERNEL.search(use.user.rest):
        return True
    return flops.of(use.spot.computation, use.user) > 0


def _partner(use: Use) -> int:
    computation, own, _ = use.spot
    operands = use.user.operands if use.user else []
    return max((computation[name].size for name in operands if name != own.name), default=own.size)


def _name(instruction: Instruction) -> str:
    return scopes.operation(instruction.op_name) or instruction.opcode


def _spec(transfer: Transfer, axes: tuple[str, ...], whole: Program, mesh: DeviceMesh) -> Entries:
    """That of the array before partitioning if it can be found, or else the gathered axes."""
    gather, shard = transfer.instruction, transfer.input.array.shape
    if origin := whole.by_origin.get((gather.op_name, gather.frame)):
        for spot in (origin, *map(origin.operand, range(len(origin.instruction.operands)))):
            if not spot.type.startswith("("):
                sharding = shardings.read(spot.instruction.sharding, mesh)
                counts = [ways(entry, sharding.mesh.sizes) for entry in sharding.spec]
                shape = tuple(map(math.prod, zip(shard, counts, strict=False)))
                if shape == spot.array.shape and set(axes) <= set(used_axes(sharding.spec)):
                    return trimmed(sharding.spec)
    return (*[None] * min(gather.numbers("dimensions")[0], len(shard)), entry_of(axes))
