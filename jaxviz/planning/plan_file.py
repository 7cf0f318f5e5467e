"""The plan format. Axes and rules are lists, so that sorting keys cannot reorder them."""

from os import PathLike
from typing import Any

import msgspec

from jaxviz.placement import files
from jaxviz.placement.specs import Entries, Entry
from jaxviz.planning.scheme import Scheme, as_logical_axes, as_mesh, as_rules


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


def write(path: str | PathLike[str], scheme: Scheme) -> None:
    mesh = scheme.mesh
    body = _Plan(
        list(map(files.Axis, mesh.axis_names, mesh.axis_sizes, mesh.axis_types)),
        [_Rule(*rule) for rule in scheme.rules],
        tuple(_LogicalAxis(*pair) for pair in scheme.logical_axes),
    )
    files.write(path, files.PLAN, body, indent=2)


def read(document: dict[str, Any]) -> Scheme:
    saved = msgspec.convert(document, _Plan, strict=False)
    sizes = {axis.name: axis.size for axis in saved.mesh}
    if len(sizes) < len(saved.mesh):
        raise msgspec.ValidationError("the mesh repeats an axis name")
    return Scheme(
        as_mesh(sizes, [axis.type for axis in saved.mesh]),
        as_rules([(rule.pattern, rule.spec) for rule in saved.rules]),
        as_logical_axes([(axis.name, axis.axes) for axis in saved.logical_axes]),
    )
