"""A program's arguments, results and intermediates, with their shapes and shardings."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.specs import LeafInfo
from jaxviz.steps.findings.evidence import Result
from jaxviz.steps.hlo import flow, shardings
from jaxviz.steps.hlo.flow import Spot, is_plumbing
from jaxviz.steps.hlo.module import Computation, Instruction, Module, UnreadableError
from jaxviz.steps.hlo.program import Program, operation_of
from jaxviz.steps.records import Array, Value, Values

_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}")
_DONOR = re.compile(r"\((\d+), \{\}")


def read_aliases(module: Module) -> dict[int, int]:
    """For each result that reuses a parameter's memory, the number of that parameter."""
    return {int(result or 0): int(number) for result, number in _ALIAS.findall(module.header)}


def read_donated(module: Module) -> set[int]:
    return set(map(int, _DONOR.findall(module.header)))


def read_parameters(module: Module) -> list[Spot]:
    entry = module.computations[module.entry]
    return [Spot(entry, entry.parameters[str(number)]) for number in range(len(entry.parameters))]


def read_results(program: Program, aliased: Collection[int]) -> list[Result]:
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


_MESH = re.compile(r"#sdy\.mesh<\[(.*?)\]|sharding=\{+mesh\[(.*?)\]")
_AXIS = re.compile(r"""["']([^"']*)["']=(\d+)""")
_KEY = re.compile(r"""\['((?:[^'\\]|\\.)*)'\]|\[(?:<flat index )?(.*?)>?\]|\.?([^.\[]+)""")
_HOST_MEMORY = "S(5)"


class Arguments(NamedTuple):
    placement: Placement
    donated: frozenset[str]
    successors: dict[str, Leaf]


def mesh_of(module: Module) -> DeviceMesh:
    """The first mesh that the program names. Without Shardy, the names of its axes are lost."""
    partitions = re.search(r"\bnum_partitions=(\d+)", module.header)
    devices = int(partitions[1]) if partitions else 1
    texts = (module.header, *(instruction.rest for _, instruction in module))
    for found in (found for text in texts for found in _MESH.finditer(text)):
        sizes = {name: int(size) for name, size in _AXIS.findall(found[1] or found[2] or "")}
        if sizes and math.prod(sizes.values()) == devices:
            return DeviceMesh(tuple(sizes), tuple(sizes.values()), ("Auto",) * len(sizes))
    return DeviceMesh(("devices",), (devices,), ("Auto",))


def read_arguments(
    given: Module, propagated: Module | None, finished: Module, mesh: DeviceMesh
) -> Arguments:
    """`given` is the program as JAX gave it, and `propagated` has every value's sharding."""
    leaves: dict[str, Leaf] = {}
    paths: dict[int, str] = {}
    named = propagated or given
    parameters = zip(*map(read_parameters, (given, named, finished)), strict=True)
    for number, (whole, sharded, local) in enumerate(parameters):
        if whole.array.dtype != "token":
            sharding = sharded.instruction.sharding or local.instruction.sharding
            path = _path(whole.instruction.op_name) or f"args/{number}"
            paths[number] = path if path not in leaves else f"{path}/{number}"
            leaves[paths[number]] = Leaf(paths[number], _info(whole, sharding, mesh))
    placement = Placement(tuple(leaves.values()))
    donated = frozenset(paths[number] for number in read_donated(given) if number in paths)
    shards = [spot.array for spot in flow.results(finished)]
    results, successors = flow.results(named), {}
    for path, number in _replacing(placement, donated, [spot.array for spot in results]).items():
        before = placement[path].info
        if propagated:
            after = replace(
                _info(results[number], results[number].sharding, mesh), memory=before.memory
            )
        else:
            after = _by_shard(before, shards[number])
        successors[path] = Leaf(path, after)
    return Arguments(placement, donated, successors)


def _path(label: str) -> str:
    """From JAX's `state['layers'][0].kernel` to `state/layers/0/kernel`."""
    return "/".join("".join(parts) for parts in _KEY.findall(label))


def _info(spot: Spot, sharding: str, mesh: DeviceMesh) -> LeafInfo:
    info = shardings.describe(spot.array, sharding, mesh)[0]
    return replace(info, memory="pinned_host") if _HOST_MEMORY in spot.type else info


def _by_shard(argument: LeafInfo, shard: Array) -> LeafInfo:
    """The finished program has a result's shape on a device, but not its spec."""
    info = replace(argument, dtype=shard.jax_dtype, item_bits=shard.item_bits)
    if shard.shape == argument.shard_shape:
        return info
    return replace(info, spec=None, status="unplaced", note=f"in shards of {shard}")


def _replacing(
    placement: Placement, donated: frozenset[str], results: list[Array]
) -> dict[str, int]:
    """An argument is replaced by the first free run of results with the shapes of its leaves."""
    arguments = defaultdict(list)
    for leaf in placement:
        arguments[leaf.path.partition("/")[0]].append(leaf)
    shapes: list[tuple[int, ...] | None] = [array.shape for array in results]
    found = {}
    for leaves in sorted(arguments.values(), key=lambda leaves: leaves[0].path not in donated):
        wanted = [leaf.shape for leaf in leaves]
        for start, shape in enumerate(shapes):
            end = start + len(wanted)
            if shape == wanted[0] and shapes[start:end] == wanted:
                found.update({leaf.path: start + n for n, leaf in enumerate(leaves)})
                shapes[start:end] = [None] * len(wanted)
                break
    return found


_DRAWS = re.compile(r"jit\(_(uniform|randint|shuffle|threefry_random_bits\w*)\)|random_bits")
_MOST_KEYS = 2**16
_MAKES_NOTHING = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "opt-barrier"}
    | {"while", "call", "conditional", "after-all", "partition-id"}
)


def read_values(program: Program, mesh: DeviceMesh) -> tuple[Values, list[str]]:
    """The values in program order, and each form of sharding that could not be read."""
    describe = cache(partial(shardings.describe, mesh=mesh))
    found, unread = [], []
    module = program.module
    for computation, instruction in _in_order(module, module.computations[module.entry], set()):
        if not _is_written_by_the_user(instruction):
            continue
        place = program.sources.own(computation, instruction).place()
        if not place["stack"]:
            continue
        operation = operation_of(instruction.op_name)
        arrays = instruction.arrays
        each = instruction.element_shardings or [instruction.sharding] * len(arrays)
        for array, text in zip(arrays, each, strict=True):
            if array.dtype == "token" or (not array.shape and _is_index(array, instruction)):
                continue
            try:
                found.append(Value(operation, *describe(array, text), **place))
            except UnreadableError as error:
                unread.append(f"values with {error}")
    return Values.of(found), list(dict.fromkeys(unread))


def whole_random(program: Program) -> set[str]:
    """The lines that draw random bits in two halves, as threefry does if not partitionable."""
    lines = set()
    for computation, instruction in program.module:
        if instruction.opcode == "concatenate" and instruction.result.startswith("u32"):
            is_large = instruction.size > _MOST_KEYS
            if is_large and _DRAWS.search(program.sources.name(computation, instruction)):
                lines.add(program.sources.own(computation, instruction).source)
    return lines


def _in_order(
    module: Module, computation: Computation, seen: set[str]
) -> Iterator[tuple[Computation, Instruction]]:
    """A loop's body stands where the loop does. Conditions and reducers are left out."""
    for instruction in computation:
        if instruction.opcode in ("while", "call", "conditional"):
            for name in instruction.callees:
                if name not in seen and name != instruction.callee("condition"):
                    seen.add(name)
                    yield from _in_order(module, module.computations[name], seen)
        yield computation, instruction


def _is_written_by_the_user(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    if opcode in _MAKES_NOTHING or not instruction.op_name or is_plumbing(instruction):
        return False
    operation = operation_of(instruction.op_name)
    if opcode == "copy":  # Others are XLA's own.
        return operation in ("sharding_constraint", "reshard", "device_put", "copy")
    if opcode == "broadcast":  # Others stretch an operand to the shape of the result.
        return operation == "broadcast_in_dim"
    return "SPMDFullToShardShape" not in instruction.rest


def _is_index(scalar: Array, instruction: Instruction) -> bool:
    """Loops count and slice with scalars that nobody wrote."""
    return "while/" in instruction.op_name and scalar.dtype[0] in "sup"
