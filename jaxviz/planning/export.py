"""A plan as source code that needs JAX alone. Users' text enters only through `repr`."""

from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING

from jaxviz.placement.specs import format_spec
from jaxviz.planning.assignment import logical_rules

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


_TEMPLATE = Template(files(__package__).joinpath("export.py.template").read_text(encoding="utf-8"))


def to_code(plan: "Plan") -> str:
    mesh = plan.device_mesh
    types = ", ".join(f"AxisType.{kind}" for kind in mesh.axis_types)
    return _TEMPLATE.substitute(
        size=mesh.size,
        shape=repr(mesh.axis_sizes),
        names=repr(mesh.axis_names),
        types=f"({types},)" if len(mesh.axis_types) == 1 else f"({types})",
        rules="".join(f"    ({p!r}, {format_spec(spec)}),\n" for p, spec in plan.rule_list),
        logical_axes=repr(logical_rules(plan)),
    )
