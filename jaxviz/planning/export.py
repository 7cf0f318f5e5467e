"""A plan as a file, and as source code that needs JAX alone."""

import keyword
from importlib.resources import files
from os import PathLike
from string import Template
from typing import Any

import msgspec

from jaxviz.hardware.torus import crossing_order
from jaxviz.placement import documents
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entries, Entry, format_spec
from jaxviz.placement.trees import LONE_LEAF
from jaxviz.planning.assignment import RuleSet, logical_rules

# A tree with more top-level keys is called `tree` in the usage comment, which must fit a line.
_MOST_PARTS = 8
_TEMPLATE = Template(files(__package__).joinpath("export.py.template").read_text(encoding="utf-8"))


class _SavedRule(documents.Record):
    pattern: str
    spec: Entries | str


class _SavedLogicalAxis(documents.Record):
    name: str
    axes: Entry


class _SavedPlan(documents.Record):
    mesh: list[documents.Axis]
    rules: list[_SavedRule]
    logical_axes: tuple[_SavedLogicalAxis, ...] = ()


def write_plan(path: str | PathLike[str], plan: RuleSet) -> None:
    body = _SavedPlan(
        documents.axes_of_mesh(plan.device_mesh),
        [_SavedRule(*rule) for rule in plan.rule_list],
        tuple(_SavedLogicalAxis(*pair) for pair in plan.logical_axes),
    )
    documents.write(path, documents.PLAN, body, indent=2)


def read_plan(document: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Plan`."""
    saved = msgspec.convert(document, _SavedPlan, strict=False)
    mesh = documents.mesh_of_axes(saved.mesh)
    return {
        "mesh": mesh.sizes,
        "axis_types": mesh.axis_types,
        "rules": [(rule.pattern, rule.spec) for rule in saved.rules],
        "logical_axes": [(axis.name, axis.axes) for axis in saved.logical_axes],
    }


def to_code(plan: RuleSet, placement: Placement | None) -> str:
    mesh = plan.device_mesh
    types = ", ".join(f"AxisType.{kind}" for kind in mesh.axis_types)
    code = _TEMPLATE.substitute(
        size=mesh.size,
        shape=repr(mesh.axis_sizes),
        crossing=repr(crossing_order(mesh.axis_names)),
        names=repr(mesh.axis_names),
        types=f"({types},)" if len(mesh.axis_types) == 1 else f"({types})",
        rules="".join(f"    ({p!r}, {format_spec(spec)}),\n" for p, spec in plan.rule_list),
        logical_axes="".join(f"    {pair!r},\n" for pair in logical_rules(plan)),
    )
    return f"{code}\n\n{_usage(placement.paths)}\n" if placement else code


def _usage(paths: tuple[str, ...]) -> str:
    """A comment with the call whose paths are the ones that the rules were written for."""
    parts = list(dict.fromkeys(path.partition("/")[0] for path in paths))
    if parts == [LONE_LEAF]:
        argument = LONE_LEAF
    elif len(parts) > _MOST_PARTS:
        argument = "tree"
    elif parts == [str(number) for number in range(len(parts))]:
        argument = f"[{', '.join(f'part_{part}' for part in parts)}]"
    else:
        argument = "{" + ", ".join(f"{part!r}: {_variable(part)}" for part in parts) + "}"
    return (
        f"# The rules were written for paths such as {max(paths[:100], key=len)!r}.\n"
        "# A path starts at the tree that you pass, so give its parts the same names:\n"
        f"#     shardings({argument})"
    )


def _variable(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else "..."
