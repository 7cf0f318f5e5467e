"""`Plan`: the public face of a mesh and its rules."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from types import MappingProxyType
from typing import Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from msgspec.structs import replace

from jaxviz.checks.report import Report
from jaxviz.display import Shown
from jaxviz.hardware.accelerators import HardwareLike, as_hardware
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.reader import inspect
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entry, format_spec
from jaxviz.planning import assignment, execution, export, plan_file, presets, recovery, validation
from jaxviz.planning.parts import Rules, as_logical_axes, as_mesh, as_rules
from jaxviz.planning.repair import repair

MeshLike = Mapping[str, int] | str | Mesh | AbstractMesh | DeviceMesh
Pairs = Mapping[str, Any] | Iterable[tuple[str, Any]] | None


class Plan(Shown):
    """A mesh, and rules that give every leaf of a tree a spec. Immutable.

    A rule is a glob that matches a whole path or any tail of it that starts after a `/`. The
    first match wins. A leaf that no rule matches takes its Flax annotation through
    `logical_axes`, or else is replicated. Scalars are always replicated. `axis_types` is one
    type for all axes, a sequence or a mapping; the default is Auto.
    """

    __slots__ = ("_changes", "_logical_axes", "_mesh", "_rules")

    def __init__(
        self,
        mesh: MeshLike,
        rules: Pairs = None,
        *,
        logical_axes: Pairs = None,
        axis_types: Any = None,
    ) -> None:
        self._mesh = as_mesh(mesh, axis_types)
        self._rules = as_rules(rules)
        self._logical_axes = as_logical_axes(logical_axes)
        self._changes: tuple[str, ...] = ()

    @classmethod
    def from_tree(
        cls, tree: Any, *, mesh: MeshLike | None = None, logical_axes: Pairs = None
    ) -> "Plan":
        """The plan that a placed or annotated tree follows now.

        Annotations give axes no size, so for a tree that is on no mesh each has size 1
        unless `mesh` is given.
        """
        placement, axes = inspect(tree), as_logical_axes(logical_axes)
        mesh = recovery.mesh_of(placement, axes) if mesh is None else mesh
        plan, changes = recovery.recover(cls(mesh, logical_axes=axes), placement)
        return Plan._with_changes(plan, changes)

    @classmethod
    def preset(cls, name: str, tree: Any, mesh: MeshLike | int) -> "Plan":
        """A plan for `tree` that passes its check, on a mesh or on a number of devices.

        `name` is "data parallel", "fsdp", "tensor parallel" or "fsdp + tensor parallel".
        """
        if not isinstance(name, str):
            raise TypeError("The preset's name comes first: Plan.preset('fsdp', tree, 8).")
        return presets.with_preset(cls(presets.mesh_for(name, mesh)), name, inspect(tree))

    def _with_changes(self, changes: tuple[str, ...]) -> "Plan":
        """Only for a plan that has just been made, which nobody else holds yet."""
        self._changes = changes
        return self

    def reshaped(self, shape: tuple[int, ...]) -> "Plan":
        """The same axes with other sizes."""
        return self.replace(mesh=replace(self._mesh, axis_sizes=shape))

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._mesh

    @property
    def rule_list(self) -> Rules:
        return self._rules

    @property
    def mesh(self) -> Mapping[str, int]:
        return MappingProxyType(self._mesh.sizes)

    @property
    def axis_types(self) -> Mapping[str, str]:
        return MappingProxyType(dict(zip(self.mesh, self._mesh.axis_types, strict=True)))

    @property
    def rules(self) -> Mapping[str, PartitionSpec]:
        return MappingProxyType({p: PartitionSpec(*spec) for p, spec in self._rules})

    @property
    def logical_axes(self) -> tuple[tuple[str, Entry], ...]:
        return self._logical_axes

    @property
    def changes(self) -> tuple[str, ...]:
        """What `repair` changed, or what `from_tree` could not keep, to arrive at this plan."""
        return self._changes

    def replace(
        self,
        *,
        mesh: MeshLike | None = None,
        rules: Pairs = None,
        logical_axes: Pairs = None,
        axis_types: Any = None,
    ) -> "Plan":
        """A copy with some parts changed. Axes that keep their name keep their type."""
        mesh = self._mesh if mesh is None else mesh
        if axis_types is None and not isinstance(mesh, Mesh | AbstractMesh | DeviceMesh):
            axis_types = [self.axis_types.get(name, "Auto") for name in as_mesh(mesh).axis_names]
        return Plan(
            mesh,
            self._rules if rules is None else rules,
            logical_axes=self.logical_axes if logical_axes is None else logical_axes,
            axis_types=axis_types,
        )

    def preview(self, tree: Any) -> Placement:
        """Where the leaves would live, on planned devices 0..n-1. Needs no devices.

        A leaf whose spec does not fit has the status "invalid".
        """
        return assignment.preview(self, inspect(tree))

    def check(self, tree: Any, *, hardware: HardwareLike = None) -> Report:
        """Every problem with this plan for `tree`, each with its paths and a fix.

        With `hardware`, arrays that exceed a device's memory are one.
        """
        return validation.check(self, inspect(tree), as_hardware(hardware))

    def repair(self, tree: Any) -> "Plan":
        """The nearest plan that passes `check`, on the same mesh. See its `changes`."""
        return Plan._with_changes(*repair(self, inspect(tree)))

    def shardings(self, tree: Any, *, devices: Sequence[Any] | None = None) -> Any:
        """A tree like `tree` with a `NamedSharding` for each array; for a Placement, a dict."""
        return execution.shardings(self, tree, devices)

    def place(self, tree: Any, *, devices: Sequence[Any] | None = None) -> Any:
        """A copy of `tree` on real devices: accelerators if there are enough, else simulated."""
        return execution.place(self, tree, devices)

    def to_code(self) -> str:
        """Source that defines `mesh` and `shardings(tree)` without importing jaxviz."""
        return export.to_code(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as JSON that `jv.load` opens."""
        plan_file.write(path, self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        mine = (self._mesh, self._rules, self._logical_axes)
        return mine == (other.device_mesh, other.rule_list, other.logical_axes)

    def __hash__(self) -> int:
        return hash((self._mesh, self._rules, self._logical_axes))

    def __repr__(self) -> str:
        rules = "".join(f"\n        {p!r}: {format_spec(spec)}," for p, spec in self._rules)
        lines = [
            "Plan(",
            f"    mesh={dict(self.mesh)},",
            f"    rules={{{rules}\n    }}," if rules else "    rules={},",
            *([f"    logical_axes={list(self.logical_axes)},"] if self.logical_axes else []),
            f"    axis_types={dict(self.axis_types)},",
            ")",
            *(f"# {change}" for change in self.changes),
        ]
        return "\n".join(lines)


def require_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise TypeError(f"A plan must be a jv.Plan, not {type(plan).__name__}.")
    return plan
