"""A plan as source code that needs JAX alone. Users' text enters only through `repr`."""

from importlib.resources import files
from string import Template

from jaxviz.placement.specs import format_spec
from jaxviz.planning.assignment import logical_rules
from jaxviz.planning.scheme import Scheme

_TEMPLATE = Template(files(__package__).joinpath("export.py.template").read_text(encoding="utf-8"))


def to_code(scheme: Scheme) -> str:
    mesh = scheme.mesh
    types = [f"AxisType.{kind}" for kind in mesh.axis_types]
    return _TEMPLATE.substitute(
        size=mesh.size,
        shape=repr(mesh.axis_sizes),
        names=repr(mesh.axis_names),
        types=f"({', '.join(types)}{',' * (len(types) == 1)})",
        rules="".join(f"    ({p!r}, {format_spec(spec)}),\n" for p, spec in scheme.rules),
        logical_axes=repr(logical_rules(scheme)),
    )
