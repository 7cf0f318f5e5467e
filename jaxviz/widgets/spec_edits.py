"""Giving some leaves a spec, with rules that change no other leaf."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxviz.placement import folding, globs
from jaxviz.placement.records import Placement
from jaxviz.placement.rows import LeafRow
from jaxviz.placement.specs import Entries, Entry, axes_of, entry_of, padded
from jaxviz.planning.assignment import assign
from jaxviz.planning.compression import with_specs
from jaxviz.planning.plan import Plan

ROW = "this row"


class Reach(NamedTuple):
    """One choice of how far an edit goes."""

    name: str
    paths: tuple[str, ...]


def reaches(row: LeafRow, placement: Placement) -> list[Reach]:
    """The row, then parts of it, then ever more leaves of its rank whose paths end alike."""
    found = [Reach(ROW, row.all_paths)]
    if row.moments:
        found += [Reach("without its moments", row.paths), Reach("its moments", row.moments)]
    if len(row.paths) > 1:
        found.append(Reach(f"only {row.paths[0]}", row.paths[:1]))
    parts, widest = row.label.split("/"), row.all_paths
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        matched = [placement.leaves[index] for index in globs.matching(tail, placement.paths)]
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


def with_entry(spec: Entries, rank: int, dimension: int, entry: Entry) -> Entries:
    """`spec` with one dimension set. Its axes leave the dimensions that had them."""
    entries = []
    for old in padded(spec, rank)[:rank]:
        entries.append(entry_of(axis for axis in axes_of(old) if axis not in axes_of(entry)))
    entries[dimension] = entry_of(axes_of(entry))
    return tuple(entries)


def _patterns_for(paths: Sequence[str], placement: Placement) -> list[str]:
    """One tail if it matches just these paths, else a glob for each kind of path."""
    labels = folding.labels(paths)
    parts = labels[0].split("/")
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        matched = {placement.paths[index] for index in globs.matching(tail, placement.paths)}
        if matched == set(paths) and tail == tail.strip():
            return [tail]
    return labels
