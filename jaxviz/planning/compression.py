"""Finding a short list of rules that gives each leaf a wanted spec."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

from jaxviz.placement import folding
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entries, trimmed
from jaxviz.planning.assignment import assign, specs_by_leaf
from jaxviz.planning.parts import Rule

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


class _Wish(NamedTuple):
    """Leaves that one glob, kept as its parts between slashes, can stand for."""

    parts: tuple[str, ...]
    rank: int
    wanted: Entries
    present: Entries


def with_specs(
    plan: "Plan", placement: Placement, wanted: Mapping[int, Entries], kept: Collection[str] = ()
) -> "Plan":
    """`plan` with rules in front that give leaf i `wanted[i]`. Unused rules go, unless `kept`."""
    paths, leaves = placement.paths, placement.leaves
    wanted = {index: spec for index, spec in wanted.items() if leaves[index].shape}
    present = specs_by_leaf(plan, placement)
    keys = [(len(leaf.shape), wanted.get(i), present.get(i)) for i, leaf in enumerate(leaves)]
    wishes = []
    for members in folding.fold(paths, keys):
        if (first := members[0]) in wanted:
            parts = tuple(folding.label(tuple(paths[member] for member in members)).split("/"))
            wishes.append(_Wish(parts, len(leaves[first].shape), wanted[first], present[first]))
    general = (*_rules_for(wishes, 0, None), *plan.rule_list)

    # A * can reach further than meant, so leaves that end up wrong get their own path as a rule.
    # Longer paths go first, since a path also matches any longer one that ends with it.
    exact: dict[int, Rule] = {}
    while True:
        own = [exact[index] for index in sorted(exact, key=lambda index: -len(paths[index]))]
        rules: dict[str, Entries] = {}
        for pattern, spec in (*own, *general):
            rules.setdefault(pattern, spec)
        candidate = plan.replace(rules=tuple(rules.items()))
        groups = assign(candidate, placement)
        wrong = []
        for group in groups:
            rank = len(group.info.shape)
            chosen = filter(wanted.__contains__, group.members)
            wrong += [index for index in chosen if not _gives(group.spec, wanted[index], rank)]
        if not wrong:
            used = {group.rule for group in groups}
            numbered = enumerate(rules.items())
            return plan.replace(rules=[r for n, r in numbered if n in used or r[0] in kept])
        if exact.keys() >= set(wrong):
            raise ValueError(f"No rule singles out {paths[wrong[0]]}. Write one for it yourself.")
        exact.update({index: (folding.escape(paths[index]), wanted[index]) for index in wrong})


def _gives(spec: Entries, wanted: Entries, rank: int) -> bool:
    return spec == wanted or (len(spec) <= rank and trimmed(spec) == trimmed(wanted))


def _rules_for(wishes: list[_Wish], depth: int, inherited: Entries | None) -> list[Rule]:
    """Rules for wishes that share their last `depth` parts, the most specific first."""

    def served(spec: Entries | None) -> int:
        return sum(_gives(w.present if spec is None else spec, w.wanted, w.rank) for w in wishes)

    already = served(inherited)
    if already == len(wishes):
        return []
    tail = "/".join(wishes[0].parts[-depth:]) if depth else ""
    own: list[Rule] = []
    if tail and tail == tail.strip():
        [(commonest, _)] = Counter(wish.wanted for wish in wishes).most_common(1)
        if served(commonest) > already:
            own, inherited = [(tail, commonest)], commonest
    branches = defaultdict(list)
    for wish in wishes:
        if len(wish.parts) > depth:
            branches[wish.parts[-depth - 1]].append(wish)
    # Literal parts go before globs, which may cover them.
    ordered = sorted(branches, key=lambda part: re.search(r"(?<!\[)\*", part) is not None)
    rules = []
    for part in ordered:
        rules += _rules_for(branches[part], depth + 1, inherited)
    return rules + own
