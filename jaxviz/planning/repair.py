"""The nearest plan that passes its check."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from jaxviz.checks.fit import nearest_spec
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entries, format_spec
from jaxviz.planning.assignment import annotation_gaps, assign
from jaxviz.planning.compression import with_specs

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


def repair(plan: "Plan", placement: Placement) -> tuple["Plan", tuple[str, ...]]:
    """The repaired plan, and a sentence for each change."""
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
    corrected = plan.replace(rules=tuple(rules), logical_axes=logical_axes)
    repaired = with_specs(corrected, placement, wanted)
    changes = [
        f"Mapped logical axis {name!r} to None where it had no mesh axis." for name in silenced
    ]
    return repaired, (*_rule_changes(plan, repaired), *changes)


def _rule_changes(before: "Plan", after: "Plan") -> list[str]:
    old, new = dict(before.rule_list), dict(after.rule_list)
    changes = []
    for pattern, spec in new.items():
        if pattern not in old:
            changes.append(f"Added {pattern!r}: {format_spec(spec)}.")
        elif spec != old[pattern]:
            changes.append(
                f"Changed {pattern!r} from {format_spec(old[pattern])} to {format_spec(spec)}."
            )
    return changes + [f"Removed {p!r}, which was left with no leaf." for p in old if p not in new]
