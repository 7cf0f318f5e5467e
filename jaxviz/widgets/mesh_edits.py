"""Edits of a plan's mesh, as functions from one plan to the next."""

import itertools
import math
from collections.abc import Mapping

from jaxviz.placement.records import Placement
from jaxviz.placement.shapes import factorings
from jaxviz.placement.specs import Entry, axes_of, entry_of, used_axes
from jaxviz.planning import parsing, recovery
from jaxviz.planning.plan import Plan

_MOST_SHAPES = 300
_FEW_AXES = 4


def axes_on_show(plan: Plan) -> list[str]:
    """Of a mesh with many axes, such as MaxText's, only those that split anything."""
    if len(plan.mesh) <= _FEW_AXES:
        return list(plan.mesh)
    return [axis for axis, size in plan.mesh.items() if size > 1] or list(plan.mesh)[:1]


def with_typed_mesh(plan: Plan, text: str, placement: Placement) -> tuple[Plan, str]:
    """The text replaces the axes on show. The sentence says how the rules followed."""
    shown = axes_on_show(plan)
    hidden = [axis for axis in plan.mesh if axis not in shown]
    typed = parsing.parse_mesh(text, [*shown, *hidden])
    gone = [axis for axis in shown if axis not in typed]
    new = [axis for axis in typed if axis not in plan.mesh]
    renames: dict[str, str | None] = dict(zip(gone, new, strict=False))
    if len(new) > len(gone) > 1:  # Axes put between the two ends are the added ones.
        renames[gone[-1]] = new[-1]
    unmatched = [axis for axis in gone if axis not in renames]
    if not hidden:  # In a mesh of many axes, one that is left out just shrinks to size 1.
        renames |= dict.fromkeys(unmatched)
    renamed = _substitute(plan, renames, placement) if renames else plan

    # Typed axes take the places of the typed axes, so that hidden ones keep theirs.
    in_turn = iter(typed)
    order = [next(in_turn) if axis in typed else axis for axis in renamed.mesh]
    sizes = {axis: typed.get(axis, 1) for axis in (*order, *in_turn)}
    used = used_axes([entry for _, spec in plan.rule_list for entry in spec])
    followed = [
        f"{old!r} is now {name!r}" if name else f"{old!r} is dropped"
        for old, name in renames.items()
        if old in used
    ]
    sentence = f"In the rules, {' and '.join(followed)}." if followed else ""
    return renamed.replace(mesh=sizes), sentence


def add_axis(plan: Plan) -> Plan:
    parsing.require_few_axes(len(plan.mesh) + 1)
    return plan.replace(mesh={**plan.mesh, parsing.spare_names(plan.mesh)[0]: 1})


def remove_axis(plan: Plan, axis: str, placement: Placement) -> Plan:
    if len(plan.mesh) == 1:
        raise ValueError("A mesh needs at least one axis. Add another before removing this one.")
    return _substitute(plan, {axis: None}, placement)


def rename_axis(plan: Plan, old: str, new: str, placement: Placement) -> Plan:
    if new != old and new in plan.mesh:
        raise ValueError(f"The mesh already has an axis {new!r}. Choose another name.")
    return plan if new == old else _substitute(plan, {old: new}, placement)


def _substitute(plan: Plan, renames: Mapping[str, str | None], placement: Placement) -> Plan:
    """Rename axes, or drop those that map to None, in the mesh and wherever the plan uses them."""

    def entry(given: Entry) -> Entry:
        names = (renames.get(axis, axis) for axis in axes_of(given))
        return entry_of(name for name in names if name is not None)

    sizes, types = {}, []
    for axis, size in plan.mesh.items():
        if (name := renames.get(axis, axis)) is not None:
            sizes[name] = size
            types.append(plan.axis_types[axis])
    # An annotation that names a mesh axis outright now needs a logical axis to find it.
    annotated = set(recovery.annotated_axes(placement)) - set(dict(plan.logical_axes))
    logical_axes = [(old, new) for old, new in renames.items() if old in annotated]
    return Plan(
        sizes,
        [(pattern, tuple(map(entry, spec))) for pattern, spec in plan.rule_list],
        logical_axes=[*logical_axes, *((name, entry(to)) for name, to in plan.logical_axes)],
        axis_types=types,
    )


def with_device_count(plan: Plan, devices: int) -> Plan:
    """Later axes keep as much of their size as divides `devices`; the first takes the rest."""
    first, *others = axes_on_show(plan)
    sizes = dict(plan.mesh)
    for axis in reversed(others):
        sizes[axis] = math.gcd(sizes[axis], devices)
        devices //= sizes[axis]
    return plan.replace(mesh={**sizes, first: devices})


def shape_on_show(plan: Plan) -> tuple[int, ...]:
    return tuple(plan.mesh[axis] for axis in axes_on_show(plan))


def with_shape(plan: Plan, shape: tuple[int, ...]) -> Plan:
    return plan.replace(mesh={**plan.mesh, **dict(zip(axes_on_show(plan), shape, strict=True))})


def mesh_shapes(plan: Plan) -> list[tuple[int, ...]]:
    """Shapes of the axes on show with the plan's device count, its own among them."""
    own = shape_on_show(plan)
    found = itertools.islice(factorings(plan.device_mesh.size, len(own)), _MOST_SHAPES)
    return sorted({*found, own}, reverse=True)


def entry_choices(plan: Plan) -> list[Entry]:
    """What one dimension can be split over, short of listing every order of many axes."""
    axes = axes_on_show(plan)
    longest = 3 if len(axes) <= 3 else 2
    choices: list[Entry] = []
    for length in range(longest + 1):
        choices += map(entry_of, itertools.permutations(axes, length))
    return choices
