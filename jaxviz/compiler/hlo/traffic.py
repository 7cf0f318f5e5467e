"""The collectives of the finished program, each named after its twin in the partitioned one.

The finished program says what runs and how often: it has hoisted, merged and removed collectives.
The partitioned one still has each array's own line and, for the CPU compiler, its own dtype.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Mapping

from jaxviz.compiler.hlo import collectives
from jaxviz.compiler.hlo.collectives import Transfer
from jaxviz.compiler.hlo.groups import extents
from jaxviz.compiler.hlo.module import Instruction
from jaxviz.compiler.hlo.program import Program
from jaxviz.compiler.records import Array, Collective
from jaxviz.hardware import links
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.devices import DeviceMesh


def paired(finished: list[Transfer], partitioned: list[Transfer]) -> dict[Transfer, Transfer]:
    """Each finished transfer's twin, or itself if it has none, in the partitioned order."""
    groups = {id(x.groups): x.groups for x in (*finished, *partitioned)}
    members = {key: frozenset(map(frozenset, ids.tolist())) for key, ids in groups.items()}

    def essence(x: Transfer) -> Hashable:
        kind = "all-reduce" if x.kind == "reduce-scatter" else x.kind
        return kind, members[id(x.groups)], x.array.size

    # From the surest sign to the weakest. A merged instruction keeps one channel of several.
    signs: list[Callable[[Transfer], Hashable]] = [
        lambda x: (x.instruction.number("channel_id"), x.where),
        lambda x: (x.instruction.number("channel_id"), x.count),
        lambda x: (x.count, x.array.shape, x.where.phase),
        lambda x: (x.count, x.array.shape),
        lambda x: x.count,
        lambda x: None,
    ]
    claimed: dict[Transfer, Transfer] = {}
    single = finished
    for sign in signs:
        free: defaultdict[Hashable, deque[Transfer]] = defaultdict(deque)
        for twin in partitioned:
            if single and twin not in claimed:
                free[essence(twin), sign(twin)].append(twin)
        unmatched = []
        for transfer in single:
            if candidates := free[essence(transfer), sign(transfer)]:
                claimed[candidates.popleft()] = transfer
            else:
                unmatched.append(transfer)
        single = unmatched
    twins = {claimed[twin]: twin for twin in partitioned if twin in claimed}
    return twins | {transfer: transfer for transfer in single}


def described(
    twins: Mapping[Transfer, Transfer],
    whole: Program,
    mesh: DeviceMesh,
    hardware: Hardware | None,
    awaited: Container[Instruction],
    *,
    is_cpu: bool,
) -> dict[Transfer, Collective]:
    """By twin. This undoes the CPU compiler's wider dtypes and its lack of reduce-scatters."""
    arrays = {}
    merged: Counter[object] = Counter()
    for transfer, twin in twins.items():
        arrays[transfer] = Array((twin if is_cpu else transfer).array.dtype, twin.array.shape)
        merged[transfer.instruction] += arrays[transfer].nbytes
    spans_of: dict[int, dict[str, int]] = {}
    routes: dict[int, links.Route] = {}
    found = {}
    for transfer, twin in twins.items():
        kind, groups, array = transfer.kind, transfer.groups, arrays[transfer]
        is_early_sum = twin.kind == "all-reduce" and twin is not transfer
        if is_cpu and is_early_sum and collectives.is_scattered(twin, whole):
            kind = "reduce-scatter"
        if id(groups) not in spans_of:
            spans_of[id(groups)] = extents(groups, mesh.sizes)
            if hardware:
                routes[id(groups)] = links.route(groups, mesh.sizes, hardware)
        spans, together = spans_of[id(groups)], merged[transfer.instruction]
        price = links.price_on(routes[id(groups)], kind, together, hardware) if hardware else None
        if price and together:
            price = price.scaled(array.nbytes / together)
        seconds = price.ideal if price else None
        # Code that permutes by hand does so to overlap it with a matmul, as ring attention does.
        is_blocking = twin.instruction in awaited and kind != links.PERMUTE
        where = twin.where
        figures = (array.nbytes, transfer.count, seconds, where.source, "", (array,))
        found[twin] = Collective(
            kind, tuple(spans), *figures, price=price, is_blocking=is_blocking, **where.place()
        )
    return found
