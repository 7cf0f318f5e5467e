"""What a search calls its mesh axes. A step that names an axis in its own code must find it."""

import re
import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jaxviz.compiler import arrangement, lowering, stopping
from jaxviz.compiler.backends import CPU
from jaxviz.compiler.step import PerMesh, Step
from jaxviz.hardware.accelerators import Hardware
from jaxviz.planning import duties
from jaxviz.planning.plan import Plan

_UNNAMED = "unnamed axis"
_DATA = ("data", "dp", "batch", "replica")
# How JAX, and a look-up in `mesh.shape`, say that the mesh lacks an axis.
_MISSING = re.compile(r"(?:Resource axis|[Uu]nbound axis name): ([^\s.]+)|\A'(\w+)'\Z")


class Axes(NamedTuple):
    """The name of the axis for each duty, or "" where there is none. `idle` axes have no duty."""

    data: str = "data"
    fsdp: str = "fsdp"
    expert: str = "expert"
    tensor: str = "tensor"
    idle: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """In the mesh's order. The last axis talks most, so its devices are neighbours."""
        return tuple(filter(None, (*self.idle, self.data, self.fsdp, self.expert, self.tensor)))


def named_by(step: Step, hardware: Hardware, stop: threading.Event | None) -> list[str]:
    """The axes that the step's code names. It is traced with none, and given each it misses."""
    if step.training:  # It follows the plan's logical axes.
        return []
    if isinstance(step, PerMesh) and step.mesh:
        return list(step.mesh.axis_names)
    names: list[str] = []
    while True:
        plan = Plan(dict.fromkeys(names or [_UNNAMED], 1), {"*": ()})
        try:
            stopping.unless_stopped(partial(_lower, step, plan, hardware), stop)
        except stopping.Stopped:
            raise
        except Exception as error:  # Any other fault is raised when the step is compiled.
            found = _MISSING.search(str(error))
            if found and (name := found[1] or found[2]) not in names:
                names.append(name)
                continue
        return names


def _lower(step: Step, plan: Plan, hardware: Hardware) -> None:
    built = step.on(plan.device_mesh, hardware)
    where = arrangement.as_planned(built.arrays, plan)
    lowering.lower(built, where, hardware, CPU, hardware.platform == "gpu")


def with_duties(named: Sequence[str]) -> Axes:
    """Give each of the step's own axes a duty, and add an axis for each duty that is left.

    A step that holds its batch to one axis would repeat its work along a second one. So it gets
    no second one, and its weights are sharded over the first or not at all.
    """
    left = list(named)

    def take(usual: Sequence[str]) -> str:
        name = next((name for name in left if name.lower() in usual), "")
        if name:
            left.remove(name)
        return name

    data, fsdp = take(_DATA), take(["fsdp"])
    expert, tensor = take(duties.EXPERT), take(duties.MODEL)
    unknown = [name for name in left if name.lower() not in duties.SEQUENCE]
    if unknown and not (data or fsdp):
        data = take([unknown.pop(0).lower()])
    if len(unknown) == 1 and not tensor:
        tensor = take([unknown[0].lower()])
    if not (data or fsdp):
        return Axes("data", "fsdp", expert or "expert", tensor or "tensor", tuple(left))
    return Axes(data, fsdp, expert or "expert", tensor or "tensor", tuple(left))
