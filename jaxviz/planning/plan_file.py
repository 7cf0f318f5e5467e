"""How a plan is written in a file: alone, or as a part of a design."""

from typing import Any

from jaxviz.placement import documents
from jaxviz.placement.specs import Entries, Entry
from jaxviz.planning.assignment import RuleSet


class _SavedRule(documents.Record):
    pattern: str
    spec: Entries | str


class _SavedLogicalAxis(documents.Record):
    name: str
    axes: Entry


class SavedPlan(documents.Record):
    mesh: list[documents.Axis]
    rules: list[_SavedRule]
    logical_axes: tuple[_SavedLogicalAxis, ...] = ()


def pack(plan: RuleSet) -> SavedPlan:
    return SavedPlan(
        documents.axes_of_mesh(plan.device_mesh),
        [_SavedRule(*rule) for rule in plan.rule_list],
        tuple(_SavedLogicalAxis(*pair) for pair in plan.logical_axes),
    )


def unpack(saved: SavedPlan) -> dict[str, Any]:
    """The arguments of `Plan`."""
    mesh = documents.mesh_of_axes(saved.mesh)
    return {
        "mesh": mesh.sizes,
        "axis_types": mesh.axis_types,
        "rules": [(rule.pattern, rule.spec) for rule in saved.rules],
        "logical_axes": [(axis.name, axis.axes) for axis in saved.logical_axes],
    }
