"""Finding rules: a short list for wanted specs, the plan that a tree follows, and repairs."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from jaxviz.checks.specs import nearest_spec
from jaxviz.placement import patterns
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import (
    Entries,
    Entry,
    axes_of,
    entry_of,
    format_spec,
    trimmed,
    used_axes,
)
from jaxviz.planning.assignment import (
    RuleSet,
    annotation_gaps,
    assign,
    respelt_logical_axes,
    specs_by_leaf,
)
from jaxviz.planning.parsing import Rule, as_mesh, as_rules
from jaxviz.text import count, listed

# `RuleSet` or `Plan`: a function returns the kind that it is given.
AnyPlan = TypeVar("AnyPlan", bound=RuleSet)


class _Target(NamedTuple):
    """Leaves that one glob, kept as its parts between slashes, can stand for.

    `wanted` is the spec that they should get, and `present` the one that the plan gives them.
    """

    parts: tuple[str, ...]
    rank: int
    wanted: Entries
    present: Entries


def with_rules(
    plan: AnyPlan, rules: Iterable[Rule], logical_axes: Iterable[tuple[str, Entry]] | None = None
) -> AnyPlan:
    """A plan on the same mesh with these rules and, if they are given, these logical axes."""
    axes = plan.logical_axes if logical_axes is None else tuple(logical_axes)
    return type(plan)(plan.device_mesh, as_rules(rules), logical_axes=axes)


def with_specs(
    plan: AnyPlan, placement: Placement, wanted: Mapping[int, Entries], kept: Collection[str] = ()
) -> AnyPlan:
    """`plan` with rules in front that give leaf i `wanted[i]`. Unused rules go, unless `kept`."""
    paths, leaves = placement.paths, placement.leaves
    wanted = {index: spec for index, spec in wanted.items() if leaves[index].shape}
    present = specs_by_leaf(plan, placement)
    keys = [(len(leaf.shape), wanted.get(i), present.get(i)) for i, leaf in enumerate(leaves)]
    targets = []
    for members in patterns.fold(paths, keys):
        if (first := members[0]) in wanted:
            glob = patterns.folded_glob(tuple(paths[member] for member in members))
            parts = tuple(glob.split("/"))
            targets.append(_Target(parts, len(leaves[first].shape), wanted[first], present[first]))
    general = (*_rules_for(targets, 0, None), *plan.rule_list)

    # A * can reach further than meant, so leaves that end up wrong get their own path as a rule.
    # Longer paths go first, since a path also matches any longer one that ends with it.
    exact: dict[int, Rule] = {}
    while True:
        own = [exact[index] for index in sorted(exact, key=lambda index: -len(paths[index]))]
        rules: dict[str, Entries] = {}
        for pattern, spec in (*own, *general):
            rules.setdefault(pattern, spec)
        candidate = with_rules(plan, rules.items())
        groups = assign(candidate, placement)
        wrong = []
        for group in groups:
            rank = len(group.info.shape)
            for index in group.members:
                if index in wanted and not _gives(group.spec, wanted[index], rank):
                    wrong.append(index)
        if not wrong:
            used = {group.rule for group in groups}
            needed = [
                (pattern, spec)
                for number, (pattern, spec) in enumerate(rules.items())
                if number in used or pattern in kept
            ]
            return with_rules(plan, needed)
        if exact.keys() >= set(wrong):
            raise ValueError(f"No rule singles out {paths[wrong[0]]}. Write one for it yourself.")
        exact.update({index: (patterns.escape(paths[index]), wanted[index]) for index in wrong})


def _gives(spec: Entries, wanted: Entries, rank: int) -> bool:
    return spec == wanted or (len(spec) <= rank and trimmed(spec) == trimmed(wanted))


def _rules_for(targets: list[_Target], depth: int, inherited: Entries | None) -> list[Rule]:
    """Rules for targets that share their last `depth` parts, the most specific first."""

    def served(spec: Entries | None) -> int:
        return sum(_gives(t.present if spec is None else spec, t.wanted, t.rank) for t in targets)

    already = served(inherited)
    if already == len(targets):
        return []
    tail = "/".join(targets[0].parts[-depth:]) if depth else ""
    own: list[Rule] = []
    if tail and tail == tail.strip():
        [(commonest, _)] = Counter(target.wanted for target in targets).most_common(1)
        if served(commonest) > already:
            own, inherited = [(tail, commonest)], commonest
    branches = defaultdict(list)
    for target in targets:
        if len(target.parts) > depth:
            branches[target.parts[-depth - 1]].append(target)
    # Literal parts go before globs, which may cover them.
    ordered = sorted(branches, key=lambda part: re.search(r"(?<!\[)\*", part) is not None)
    rules = []
    for part in ordered:
        rules += _rules_for(branches[part], depth + 1, inherited)
    return rules + own


def main_mesh(placement: Placement) -> DeviceMesh | None:
    """The named mesh that most leaves are on."""
    infos = (leaf.info for leaf in placement.leaves)
    meshes = Counter(info.mesh for info in infos if info.mesh and info.mesh.axis_names)
    return meshes.most_common(1)[0][0] if meshes else None


def annotated_axes(placement: Placement) -> list[str]:
    annotations = (info.annotation or () for info in placement.alike)
    return list(dict.fromkeys(axis for names in annotations for axis in used_axes(names)))


def recover_rules(plan: AnyPlan, placement: Placement) -> tuple[AnyPlan, tuple[str, ...]]:
    """`plan` with the tree's rules, and a sentence on the leaves that no rule can keep in place."""
    found = main_mesh(placement)
    wanted, strays = {}, []
    for index, annotated in specs_by_leaf(plan, placement).items():
        info = placement.leaves[index].info
        if found and info.mesh and info.spec is not None and info.mesh.sizes == found.sizes:
            spec = info.spec if trimmed(info.spec) else ()
        else:
            spec = annotated
            if found and info.holder and info.shape:
                strays.append(placement.paths[index])
        if len(spec) <= len(info.shape):
            wanted[index] = spec
    note = (
        f"{count(len(strays), 'leaf')} outside the main mesh would move onto it: "
        f"{listed(patterns.folded_globs(strays))}."
    )
    return with_specs(plan, placement, wanted), (note,) if strays else ()


def default_mesh(placement: Placement, logical: tuple[tuple[str, Entry], ...]) -> DeviceMesh:
    """The mesh of `Plan.from_tree` when it is given none."""
    if found := main_mesh(placement):
        return replace(found, real_devices=None)
    # Annotations name axes but give them no size.
    axes = used_axes([target for _, target in logical]) if logical else annotated_axes(placement)
    return as_mesh(dict.fromkeys(axes or ["data"], 1))


def repair(plan: AnyPlan, placement: Placement) -> tuple[AnyPlan, tuple[str, ...]]:
    """The repaired plan, and a sentence for each change."""
    plan, corrections = _with_known_axes(plan, placement)
    wanted: dict[int, Entries] = {}
    votes: defaultdict[int, Counter[Entries]] = defaultdict(Counter)
    silenced: dict[str, None] = {}
    for group in assign(plan, placement):
        nearest = nearest_spec(group.info.shape, group.spec, plan.device_mesh.sizes)
        wanted.update(dict.fromkeys(group.members, nearest))
        if group.rule is not None and group.info.shape:
            votes[group.rule][nearest] += len(group.members)
        silenced.update({name: None for _, name in annotation_gaps(plan, group)})

    # A rule that suits none of its leaves is corrected where it stands; others gain exceptions.
    rules = list(plan.rule_list)
    for rule, specs in votes.items():
        pattern, spec = rules[rule]
        if spec not in specs:
            rules[rule] = (pattern, specs.most_common(1)[0][0])
    logical_axes = (*plan.logical_axes, *silenced.items())
    corrected = with_rules(plan, rules, logical_axes)
    repaired = with_specs(corrected, placement, wanted)
    changes = [
        f"Mapped logical axis {name!r} to None where it had no mesh axis." for name in silenced
    ]
    return repaired, (*corrections, *_rule_changes(plan, repaired), *changes)


def _with_known_axes(plan: AnyPlan, placement: Placement) -> tuple[AnyPlan, list[str]]:
    """Correct a logical axis where it stands, since rules that overrode it would hide the fault.

    An axis that resembles none of the mesh's is dropped if a leaf follows it. Otherwise it stays:
    one list of logical axes often serves several meshes.
    """
    followed = set()
    for group in assign(plan, placement):
        if group.rule is None:
            followed.update(used_axes(group.spec))
    unknown = followed - set(plan.device_mesh.sizes)
    pairs, changes = [], []
    for (name, old), (_, new) in zip(plan.logical_axes, respelt_logical_axes(plan), strict=True):
        known = entry_of(axis for axis in axes_of(new) if axis not in unknown)
        pairs.append((name, known))
        if known != old:
            changes.append(f"Changed logical axis {name!r} from {old!r} to {known!r}.")
    return with_rules(plan, plan.rule_list, pairs), changes


def _rule_changes(before: RuleSet, after: RuleSet) -> list[str]:
    old, new = dict(before.rule_list), dict(after.rule_list)
    changes = []
    for pattern, spec in new.items():
        if pattern not in old:
            changes.append(f"Added {pattern!r}: {format_spec(spec)}.")
        elif spec != old[pattern]:
            changes.append(
                f"Changed {pattern!r} from {format_spec(old[pattern])} to {format_spec(spec)}."
            )
    for pattern in old:
        if pattern not in new:
            changes.append(f"Removed {pattern!r}, which was left with no leaf.")
    return changes
