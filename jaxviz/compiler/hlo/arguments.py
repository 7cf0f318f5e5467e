"""A step's mesh, arguments and their next values, where only its programs are there to tell."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from jaxviz.compiler.hlo import flow, shardings, signature
from jaxviz.compiler.hlo.flow import Spot
from jaxviz.compiler.hlo.module import Module
from jaxviz.compiler.records import Array
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Leaf, Placement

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


def read(given: Module, propagated: Module | None, finished: Module, mesh: DeviceMesh) -> Arguments:
    """`given` is the program as JAX gave it, and `propagated` has every value's sharding."""
    leaves: dict[str, Leaf] = {}
    paths: dict[int, str] = {}
    named = propagated or given
    parameters = zip(*map(signature.parameters, (given, named, finished)), strict=True)
    for number, (whole, sharded, local) in enumerate(parameters):
        if whole.array.dtype != "token":
            sharding = sharded.instruction.sharding or local.instruction.sharding
            path = _path(whole.instruction.op_name) or f"args/{number}"
            paths[number] = path if path not in leaves else f"{path}/{number}"
            leaves[paths[number]] = Leaf(paths[number], _info(whole, sharding, mesh))
    placement = Placement(tuple(leaves.values()))
    donated = frozenset(paths[number] for number in signature.donated(given) if number in paths)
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
