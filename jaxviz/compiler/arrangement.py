"""Where a step's arguments go for a dry run: where a plan puts them, or where they are."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from msgspec.structs import replace

from jaxviz.checks.report import Finding
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.reader import read_mesh
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entry
from jaxviz.planning import assignment, execution
from jaxviz.planning.plan import Plan

_SAFE_NAME = re.compile(r"""(?:(?!['"\\])[ -~])+""")


class Place(NamedTuple):
    mesh: DeviceMesh
    spec: PartitionSpec
    memory_kind: str | None = None


@dataclass(frozen=True)
class Arrangement:
    """`places` has one for each array, and `findings` are the plan's warnings.

    Without a plan, arrays may be on other meshes than `mesh`, over the same devices.
    """

    mesh: DeviceMesh
    places: Sequence[Place]
    is_planned: bool = False
    logical_axes: Sequence[tuple[str, Entry]] = ()
    findings: Sequence[Finding] = ()

    def __post_init__(self) -> None:
        for mesh in {self.mesh, *(place.mesh for place in self.places)}:
            if odd := [name for name in mesh.axis_names if not _SAFE_NAME.fullmatch(name)]:
                raise ValueError(
                    f"XLA crashes on an axis name such as {odd[0]!r}. "
                    "Rename the axis, in plain ASCII with no quote or backslash."
                )

    def shardings(self, devices: Sequence[Any] | None) -> list[NamedSharding]:
        mesh_for = cache(lambda mesh: jax_mesh(mesh, devices))

        @cache
        def sharding(place: Place) -> NamedSharding:
            return NamedSharding(mesh_for(place.mesh), place.spec, memory_kind=place.memory_kind)

        return list(map(sharding, self.places))


def jax_mesh(mesh: DeviceMesh, devices: Sequence[Any] | None) -> Mesh | AbstractMesh:
    """The mesh on these devices. With None, it is abstract."""
    if devices is not None:
        return execution.mesh_on(mesh, devices)
    types = tuple(AxisType[kind] for kind in mesh.axis_types)
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, types)


def as_planned(arrays: Placement, plan: Plan) -> Arrangement:
    report = execution.require_valid(plan, arrays)
    specs = sorted(assignment.specs_by_leaf(plan, arrays).items())
    places = []
    for index, spec in specs:
        info = arrays.leaves[index].info
        # A plan says nothing of host memory, so what the step's own code put there stays there.
        is_offloaded = info.annotation is not None and info.memory != "device"
        kind = info.memory if is_offloaded else None
        places.append(Place(plan.device_mesh, PartitionSpec(*spec), kind))
    return Arrangement(plan.device_mesh, places, True, plan.logical_axes, report.findings)


def as_they_are(arrays: Placement, bare_spec_of: Callable[[str], Any]) -> Arrangement:
    """`bare_spec_of` gives the spec, if any, that a path has in the step's `in_shardings`."""
    leaves = [leaf for leaf in arrays if leaf.info.placeable]
    paths = {x.info.mesh: x.path for x in reversed(leaves) if x.info.mesh and x.committed}
    by_devices = {mesh.devices: path for mesh, path in paths.items() if mesh.devices}
    by_size = {mesh.size: path for mesh, path in paths.items()}
    if len(by_devices) > 1 or len(by_size) > 1:
        one, other, *_ = sorted(by_size.values() if len(by_size) > 1 else by_devices.values())
        raise ValueError(
            f"{one} and {other} are on different meshes or devices, so JAX would refuse the call. "
            "jv.check(arguments) shows how. Place them alike, or pass plan=."
        )
    # Collectives are told by the axes of one mesh: the one that is set, or else the fullest.
    held: Counter[DeviceMesh] = Counter()
    for leaf in leaves:
        if leaf.info.mesh and leaf.committed:
            held[replace(leaf.info.mesh, real_devices=None)] += math.prod(leaf.shape)
    mesh = read_mesh(jax.sharding.get_abstract_mesh())
    if held and mesh not in held:
        [(mesh, _)] = held.most_common(1)
    if not mesh.axis_names:
        raise ValueError(
            "No argument is on a mesh, so there is nothing to partition for. "
            "Pass plan=jv.Plan({'data': 8}, rules=...), or give the arguments NamedShardings."
        )
    places = []
    for leaf in leaves:
        if leaf.status == "invalid":
            raise ValueError(f"{leaf.path} cannot be placed. {leaf.note}")
        spec = bare_spec_of(leaf.path)
        own = leaf.info.mesh if leaf.committed else None
        if not isinstance(spec, PartitionSpec):
            spec = PartitionSpec(*(leaf.spec or ()), unreduced=frozenset(leaf.info.unreduced))
        kind = None if leaf.memory_kind == "device" else leaf.memory_kind
        places.append(Place(replace(own or mesh, real_devices=None), spec, kind))
    return Arrangement(mesh, places)
