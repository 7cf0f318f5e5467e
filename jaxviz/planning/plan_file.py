"""The plan format. Axes and rules are lists, so that sorting keys cannot reorder them."""

from os import PathLike
from typing import TYPE_CHECKING, Any

import msgspec

from jaxviz.placement import files
from jaxviz.placement.specs import Entries, Entry

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


class _Rule(files.Record):
    pattern: str
    spec: Entries | str


class _LogicalAxis(files.Record):
    name: str
    axes: Entry


class _Plan(files.Record):
    mesh: list[files.Axis]
    rules: list[_Rule]
    logical_axes: tuple[_LogicalAxis, ...] = ()


def write(path: str | PathLike[str], plan: "Plan") -> None:
    body = _Plan(
        files.axes_of_mesh(plan.device_mesh),
        [_Rule(*rule) for rule in plan.rule_list],
        tuple(_LogicalAxis(*pair) for pair in plan.logical_axes),
    )
    files.write(path, files.PLAN, body, indent=2)


def read(document: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Plan`."""
    saved = msgspec.convert(document, _Plan, strict=False)
    mesh = files.mesh_of_axes(saved.mesh)
    return {
        "mesh": mesh.sizes,
        "axis_types": mesh.axis_types,
        "rules": [(rule.pattern, rule.spec) for rule in saved.rules],
        "logical_axes": [(axis.name, axis.axes) for axis in saved.logical_axes],
    }
