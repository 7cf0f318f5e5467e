"""Edits of a plan's mesh and of leaves' specs, as functions from one plan to the next."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxviz.placement import patterns
from jaxviz.placement.devices import factorings
from jaxviz.placement.records import Placement, moments_of
from jaxviz.placement.rows import LeafRow
from jaxviz.placement.specs import Entries, Entry, axes_of, entry_of, padded, trimmed, used_axes
from jaxviz.planning import parsing, rules
from jaxviz.planning.assignment import assign, specs_by_leaf
from jaxviz.planning.plan import Plan
from jaxviz.planning.rules import with_specs

ROW = "this row"  # The name of the reach that an edit has at first.
MOMENTS = "its moments"
_MOST_SHAPES = 300  # In the dropdown. Chosen.
_FEW_AXES = 4  # A mesh of more has its axes of size 1 hidden. Chosen.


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
    renames = _renames(shown, hidden, list(typed))
    renamed = _substitute(plan, renames, placement) if renames else plan

    # Typed axes take the places of the typed axes, so that hidden ones keep theirs.
    in_turn = iter(typed)
    order = [next(in_turn) if axis in typed else axis for axis in renamed.mesh]
    sizes = {axis: typed.get(axis, 1) for axis in (*order, *in_turn)}
    return renamed.replace(mesh=sizes), _describe_renames(plan, renames)


def _renames(shown: list[str], hidden: list[str], typed: list[str]) -> dict[str, str | None]:
    """For each axis on show that was not typed, the new axis in its place, or None to drop it."""
    gone = [axis for axis in shown if axis not in typed]
    new = [axis for axis in typed if axis not in shown + hidden]
    renames: dict[str, str | None] = dict(zip(gone, new, strict=False))
    if len(new) > len(gone) > 1:  # Axes put between the two ends are the added ones.
        renames[gone[-1]] = new[-1]
    unmatched = [axis for axis in gone if axis not in renames]
    if not hidden:  # In a mesh of many axes, one that is left out just shrinks to size 1.
        renames |= dict.fromkeys(unmatched)
    return renames


def _describe_renames(plan: Plan, renames: Mapping[str, str | None]) -> str:
    used = used_axes([entry for _, spec in plan.rule_list for entry in spec])
    changes = []
    for old, new in renames.items():
        if old in used:
            changes.append(f"{old!r} is now {new!r}" if new else f"{old!r} is dropped")
    return f"In the rules, {' and '.join(changes)}." if changes else ""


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
    annotated = set(rules.annotated_axes(placement)) - set(dict(plan.logical_axes))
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


class Reach(NamedTuple):
    """One choice of the leaves that an edit of a row's spec changes."""

    name: str
    paths: tuple[str, ...]


def reaches(row: LeafRow, placement: Placement) -> list[Reach]:
    """The row, then parts of it, then ever more leaves of its rank whose paths end alike."""
    found = [Reach(ROW, row.all_paths)]
    if row.moments:
        found += [Reach("without its moments", row.paths), Reach(MOMENTS, row.moments)]
    if len(row.paths) > 1:
        found.append(Reach(f"only {row.paths[0]}", row.paths[:1]))
    parts, widest = row.label.split("/"), row.all_paths
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        matched = [placement.leaves[index] for index in patterns.matching(tail, placement.paths)]
        alike = [leaf.path for leaf in matched if len(leaf.shape) == len(row.info.shape)]
        wider = tuple(dict.fromkeys([*row.all_paths, *alike]))
        if len(wider) > len(widest):
            widest = wider
            found.append(Reach(f"every {tail}", wider))
    return found


def with_spec(plan: Plan, paths: Sequence[str], spec: Entries, placement: Placement) -> Plan:
    """A plan in which the leaves at `paths` have `spec`, and all others keep theirs."""
    chosen = set(paths)
    wanted: dict[int, Entries] = {}
    own_rules: set[int | None] = set()
    shared_rules: set[int | None] = set()
    for group in assign(plan, placement):
        for index in group.members:
            is_chosen = placement.paths[index] in chosen
            (own_rules if is_chosen else shared_rules).add(group.rule)
            if group.info.shape:
                wanted[index] = spec if is_chosen else group.spec
    rules = dict(plan.rule_list)
    # Rules that decide nothing but these leaves are the edit's to change.
    replaced = [plan.rule_list[n][0] for n in own_rules - shared_rules if n is not None]
    if len(replaced) == len(own_rules):
        return plan.replace(rules=rules | dict.fromkeys(replaced, spec))
    added = dict.fromkeys(_patterns_for(paths, placement), spec)
    others = {p: old for p, old in rules.items() if p not in replaced and p not in added}
    edited = plan.replace(rules=added | others)
    # Rules that were idle before stay: they may be meant for another tree.
    used = own_rules | shared_rules
    idle = [pattern for n, (pattern, _) in enumerate(plan.rule_list) if n not in used]
    return with_specs(edited, placement, wanted, kept=idle)


def lost_specs(
    before: Plan, after: Plan, placement: Placement, spared: Collection[str]
) -> dict[Entries, list[str]]:
    """The paths to which a rule gave each spec that they have no longer, other than `spared`.

    A moment that changes along with its parameter is left out, since they share a row.
    """
    present, skipped = specs_by_leaf(after, placement), set(spared)
    lost: dict[int, Entries] = {}
    for group in assign(before, placement):
        for index in group.members if group.rule is not None else ():
            is_changed = trimmed(present[index]) != trimmed(group.spec)
            if is_changed and placement.paths[index] not in skipped:
                lost[index] = group.spec
    for moment in moments_of(placement).matched:
        if lost.get(moment.leaf) == lost.get(moment.parameters[0]):
            lost.pop(moment.leaf, None)
    paths = defaultdict(list)
    for index, spec in sorted(lost.items()):
        paths[spec].append(placement.paths[index])
    return paths


def with_entry(spec: Entries, rank: int, dimension: int, entry: Entry) -> Entries:
    """`spec` with one dimension set. Its axes leave the dimensions that had them."""
    entries = []
    for old in padded(spec, rank)[:rank]:
        entries.append(entry_of(axis for axis in axes_of(old) if axis not in axes_of(entry)))
    entries[dimension] = entry_of(axes_of(entry))
    return tuple(entries)


def _patterns_for(paths: Sequence[str], placement: Placement) -> list[str]:
    """One tail if it matches just these paths, else a glob for each kind of path."""
    labels = patterns.folded_globs(paths)
    parts = labels[0].split("/")
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        matched = {placement.paths[index] for index in patterns.matching(tail, placement.paths)}
        if matched == set(paths) and tail == tail.strip():
            return [tail]
    return labels
