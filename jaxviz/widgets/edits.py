"""The explorer's edits, as functions from one plan to the next."""

import itertools
import math
from collections.abc import Callable

from jaxviz.placement import globs
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entries, Entry, axes_of, entry_of, padded
from jaxviz.planning import parsing, presets, recovery
from jaxviz.planning.plan import Plan
from jaxviz.search.shapes import factorings

_MOST_SHAPES = 300


def starting_plan(placement: Placement, count_devices: Callable[[], int]) -> Plan:
    """The plan that a tree follows; one that is on no mesh is given the machine's devices."""
    if recovery.main_mesh(placement):
        return Plan.from_tree(placement)
    return Plan(presets.balanced_mesh(count_devices()))


def with_preset(plan: Plan, name: str, placement: Placement) -> Plan:
    """The preset on the plan's mesh, which gains a second axis if the preset needs one."""
    needs_axis = all(presets.PRESETS[name]) and len(plan.mesh) < 2
    chosen = Plan.preset(name, placement, plan.device_mesh.size if needs_axis else plan.mesh)
    return plan.replace(mesh=chosen.mesh, rules=chosen.rules)


def add_axis(plan: Plan) -> Plan:
    parsing.require_few_axes(len(plan.mesh) + 1)
    return plan.replace(mesh={**plan.mesh, parsing.spare_names(plan.mesh)[0]: 1})


def remove_axis(plan: Plan, name: str) -> Plan:
    if len(plan.mesh) == 1:
        raise ValueError("A mesh needs at least one axis. Add another before removing this one.")
    return _substitute(plan, name, None)


def rename_axis(plan: Plan, old: str, new: str, placement: Placement) -> Plan:
    if new == old:
        return plan
    if new in plan.mesh:
        raise ValueError(f"The mesh already has an axis {new!r}. Choose another name.")
    renamed = _substitute(plan, old, new)
    if old in recovery.annotated_axes(placement) and old not in dict(plan.logical_axes):
        return renamed.replace(logical_axes=[(old, new), *renamed.logical_axes])
    return renamed


def _substitute(plan: Plan, old: str, new: str | None) -> Plan:
    """Rename an axis, or drop it, in the mesh and wherever the plan uses it."""

    def entry(given: Entry) -> Entry:
        names = (new if axis == old else axis for axis in axes_of(given))
        return entry_of(name for name in names if name is not None)

    kept = {name: axis for axis in plan.mesh if isinstance(name := entry(axis), str)}
    return Plan(
        {name: plan.mesh[axis] for name, axis in kept.items()},
        [(pattern, tuple(map(entry, spec))) for pattern, spec in plan.rule_list],
        logical_axes=[(name, entry(target)) for name, target in plan.logical_axes],
        axis_types=[plan.axis_types[axis] for axis in kept.values()],
    )


def with_device_count(plan: Plan, devices: int) -> Plan:
    """Later axes keep as much of their size as divides `devices`; the first takes the rest."""
    first, *others = plan.mesh
    sizes = dict(plan.mesh)
    for axis in reversed(others):
        sizes[axis] = math.gcd(sizes[axis], devices)
        devices //= sizes[axis]
    return plan.replace(mesh={**sizes, first: devices})


def mesh_shapes(plan: Plan) -> list[tuple[int, ...]]:
    """Shapes of the plan's axes with its device count, its own among them."""
    mesh = plan.device_mesh
    found = itertools.islice(factorings(mesh.size, len(plan.mesh)), _MOST_SHAPES)
    return sorted({*found, mesh.axis_sizes}, reverse=True)


def move_rule(plan: Plan, index: int, step: int) -> Plan:
    rules = list(plan.rule_list)
    rules.insert(max(0, index + step), rules.pop(index))
    return plan.replace(rules=rules)


def replace_rule(plan: Plan, index: int, rule: tuple[str, Entries] | None) -> Plan:
    rules = list(plan.rule_list)
    rules[index : index + 1] = [] if rule is None else [rule]
    return plan.replace(rules=rules)


def with_spec(plan: Plan, pattern: str, spec: Entries, path: str, placement: Placement) -> Plan:
    """Give `pattern` this spec: in place if that rule decides `path` now, else in front.

    A rule that thereby loses its last leaf is dropped.
    """

    def winners(rules: dict[str, Entries], paths: tuple[str, ...]) -> set[str]:
        patterns = tuple(rules)
        return {patterns[n] for n in set(globs.first_matches(patterns, paths)) if n is not None}

    old = dict(plan.rule_list)
    if pattern in winners(old, (path,)):
        return plan.replace(rules=old | {pattern: spec})
    new = {pattern: spec} | old | {pattern: spec}
    superseded = winners(old, placement.paths) - winners(new, placement.paths)
    return plan.replace(rules={p: s for p, s in new.items() if p not in superseded})


def with_entry(spec: Entries, rank: int, dimension: int, entry: Entry) -> Entries:
    """`spec` with one dimension set; its axes leave the dimensions that had them."""
    entries = [
        entry_of(axis for axis in axes_of(old) if axis not in axes_of(entry))
        for old in padded(spec, rank)[:rank]
    ]
    entries[dimension] = entry
    return tuple(entries)


def entry_choices(plan: Plan) -> list[Entry]:
    """What one dimension can be split over, short of listing every order of many axes."""
    longest = 3 if len(plan.mesh) <= 3 else 2
    orders = (itertools.permutations(plan.mesh, n) for n in range(longest + 1))
    return [entry_of(axes) for axes in itertools.chain(*orders)]


def scopes(label: str, placement: Placement) -> tuple[dict[str, int], str]:
    """The tails of a row's label that reach ever more leaves, and the one to suggest.

    The suggestion is the first that joins a parameter to its optimizer state.
    """
    parts = label.split("/")
    reach: dict[str, int] = {}
    suggested = None
    for tail in filter(str.strip, ("/".join(parts[start:]) for start in range(len(parts)))):
        matched = [placement.leaves[index] for index in globs.matching(tail, placement.paths)]
        if len(matched) not in reach.values():
            reach[tail] = len(matched)
            if suggested is None and len({leaf.info.optimizer for leaf in matched}) == 2:
                suggested = tail
    return reach, suggested or label
