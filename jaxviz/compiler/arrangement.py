"""Where a step's arguments go for a dry run: where a plan puts them, or where they are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz.checks.report import Finding
from jaxviz.compiler.step import Step
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.reader import read_mesh
from jaxviz.planning import assignment, execution
from jaxviz.planning.plan import Plan, require_plan

_SAFE_NAME = re.compile(r"""(?:(?!['"\\])[ -~])+""")


@dataclass(frozen=True)
class Arrangement:
    """`places` has a spec and a memory kind for each array. `findings` are the plan's warnings."""

    mesh: DeviceMesh
    places: Sequence[tuple[PartitionSpec, str | None]]
    findings: Sequence[Finding] = ()

    def __post_init__(self) -> None:
        if odd := [name for name in self.mesh.axis_names if not _SAFE_NAME.fullmatch(name)]:
            raise ValueError(
                f"XLA crashes on an axis name such as {odd[0]!r}. "
                "Rename the axis, in plain ASCII with no quote or backslash."
            )

    def shardings(self, mesh: Any) -> list[NamedSharding]:
        sharding = cache(lambda spec, kind: NamedSharding(mesh, spec, memory_kind=kind))
        return [sharding(*place) for place in self.places]


def as_planned(step: Step, plan: Plan) -> Arrangement:
    report = execution.require_valid(require_plan(plan), step.placement)
    specs = assignment.specs_by_leaf(plan, step.placement)
    places = [(PartitionSpec(*specs[slot]), None) for slot in step.slots]
    return Arrangement(plan.device_mesh, places, report.findings)


def as_they_are(step: Step) -> Arrangement:
    leaves = [step.placement.leaves[slot] for slot in step.slots]
    paths = {x.info.mesh: x.path for x in reversed(leaves) if x.info.mesh and x.committed}
    if len(paths) > 1:
        one, other, *_ = sorted(paths.values())
        raise ValueError(
            f"{one} and {other} are on different meshes or devices, so JAX would refuse the call. "
            "jv.check(arguments) shows how. Place them alike, or pass plan=."
        )
    mesh = next(iter(paths), None) or read_mesh(jax.sharding.get_abstract_mesh())
    if not mesh.axis_names:
        raise ValueError(
            "No argument is on a mesh, so there is nothing to partition for. "
            "Pass plan=jv.Plan({'data': 8}, rules=...), or give the arguments NamedShardings."
        )
    places = []
    for leaf in leaves:
        if leaf.status == "invalid":
            raise ValueError(f"{leaf.path} cannot be placed. {leaf.note}")
        spec = PartitionSpec(*(leaf.spec or ()), unreduced=frozenset(leaf.info.unreduced))
        places.append((spec, None if leaf.memory_kind == "device" else leaf.memory_kind))
    return Arrangement(DeviceMesh(mesh.axis_names, mesh.axis_sizes, mesh.axis_types), places)


def real_devices(step: Step, mesh: DeviceMesh) -> list[Any]:
    """If an argument is on a real mesh of this shape, its devices: the step may name that mesh."""
    for item, leaf in zip(step.items, step.placement, strict=True):
        sharding = getattr(item.value, "sharding", None) if leaf.info.mesh else None
        own = getattr(sharding, "mesh", None)
        if isinstance(own, Mesh) and list(own.shape.items()) == list(mesh.sizes.items()):
            return list(own.devices.flat)
    return []
