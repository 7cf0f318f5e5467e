"""Which spec a plan gives each leaf, and the placement that follows."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from msgspec.structs import replace

from jaxviz.placement import globs
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.reader import item_bits
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.specs import Entries, Entry, axes_of, entry_of, padded, problems, used_axes

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


class Group(NamedTuple):
    """Placeable leaves that are alike and take their spec from the same source."""

    members: list[int]
    info: LeafInfo
    rule: int | None
    spec: Entries


def assign(plan: "Plan", placement: Placement) -> list[Group]:
    winners = globs.first_matches(plan.patterns, placement.paths)
    members = defaultdict(list)
    for index, (leaf, rule) in enumerate(zip(placement.leaves, winners, strict=True)):
        members[leaf.info, rule].append(index)
    return [
        Group(indices, info, rule, _spec(plan, info, rule))
        for (info, rule), indices in members.items()
        if info.placeable
    ]


def specs_by_leaf(plan: "Plan", placement: Placement) -> dict[int, Entries]:
    return {index: group.spec for group in assign(plan, placement) for index in group.members}


def _spec(plan: "Plan", info: LeafInfo, rule: int | None) -> Entries:
    if not info.shape:
        return ()
    if rule is not None:
        return plan.rule_list[rule][1]
    return logical_spec(plan, info.annotation or ())


def logical_spec(plan: "Plan", names: Entries) -> Entries:
    """The spec of a value whose dimensions have these logical names."""
    chosen = choose_logical(plan, names)
    spec = []
    for dimension, entry in enumerate(names):
        targets = [chosen.get((dimension, name)) for name in axes_of(entry)]
        spec.append(entry_of(used_axes(targets)))
    return tuple(spec)


def logical_rules(plan: "Plan") -> list[tuple[str, Entry]]:
    """The plan's logical axes; a mesh axis that they do not mention stands for itself."""
    mapped = {name for name, _ in plan.logical_axes}
    own = [(axis, axis) for axis in plan.device_mesh.axis_names if axis not in mapped]
    return [*own, *plan.logical_axes]


def choose_logical(plan: "Plan", annotation: Entries) -> dict[tuple[int, str], Entry]:
    """Mesh axes by dimension and name. As in linen, the first rule whose axes are free wins."""
    chosen: dict[tuple[int, str], Entry] = {}
    taken: set[str] = set()
    for name, target in logical_rules(plan):
        for dimension, entry in enumerate(annotation):
            is_open = name in axes_of(entry) and (dimension, name) not in chosen
            if is_open and taken.isdisjoint(axes_of(target)):
                chosen[dimension, name] = target
                taken.update(axes_of(target))
    return chosen


def annotation_gaps(plan: "Plan", group: Group) -> list[tuple[int, str]]:
    """The dimensions and annotated names that get no mesh axis, which Flax allows in silence."""
    annotation = group.info.annotation
    if group.rule is not None or annotation is None or not group.info.shape:
        return []
    chosen = choose_logical(plan, annotation)
    named = [(d, name) for d, entry in enumerate(annotation) for name in axes_of(entry)]
    return [key for key in named if key not in chosen]


def preview(plan: "Plan", placement: Placement) -> Placement:
    """The placement under `plan`. As in `jax.device_put`, an array at two paths becomes two."""
    leaves = list(placement.leaves)
    distinct: dict[LeafInfo, LeafInfo] = {}  # Equal infos that are one object compare at once.
    for group in assign(plan, placement):
        planned = _planned(group.info, plan.device_mesh, group.spec)
        if planned.eager and group.rule is not None:
            planned = replace(planned, annotation=planned.spec)
        planned = distinct.setdefault(planned, planned)
        for index in group.members:
            leaves[index] = Leaf(leaves[index].path, planned)
    return Placement(tuple(leaves), placement.outline)


def _planned(info: LeafInfo, mesh: DeviceMesh, spec: Entries) -> LeafInfo:
    if info.status == "host":  # JAX narrows 64-bit values on their way to a device.
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(info.dtype))
        info = replace(info, dtype=str(dtype), item_bits=item_bits(dtype))
    note = " ".join(problem.message for problem in problems(info.shape, spec, mesh.sizes))
    return replace(
        info,
        status="invalid" if note else "placed",
        mesh=mesh,
        spec=padded(spec, len(info.shape)),
        unreduced=(),
        committed=True,
        memory="device",
        note=note,
    )
