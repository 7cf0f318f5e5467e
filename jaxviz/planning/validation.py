"""Everything that is wrong with a plan for a tree."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxviz.checks.fit import spec_findings
from jaxviz.checks.report import Finding, Report, merged
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement import folding, globs
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import axes_of
from jaxviz.planning.assignment import (
    Group,
    annotation_gaps,
    assign,
    choose_logical,
    logical_rules,
    preview,
)
from jaxviz.planning.memory import state_findings
from jaxviz.text import closest

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


# Explaining an unused rule takes a pass over the paths, so only so many get one.
_EXPLAINED_RULES = 20


def check(plan: "Plan", placement: Placement, hardware: Hardware | None = None) -> Report:
    groups = assign(plan, placement)
    findings = [
        replace(finding, paths=tuple(placement.paths[index] for index in group.members))
        for group in groups
        for finding in (
            *spec_findings((), group.info.shape, group.spec, plan.device_mesh.sizes),
            *_annotation_findings(plan, group),
        )
    ]
    unused = sorted(set(range(len(plan.rule_list))) - {group.rule for group in groups})
    explained = (
        _unused_rule(plan, rule, placement.paths if n < _EXPLAINED_RULES else None)
        for n, rule in enumerate(unused)
    )
    excess = state_findings(preview(plan, placement), hardware) if hardware else []
    return Report([*merged(findings), *excess, *explained])


def _annotation_findings(plan: "Plan", group: Group) -> Iterator[Finding]:
    for dimension, name in annotation_gaps(plan, group):
        targets = [target for logical, target in logical_rules(plan) if logical == name]
        if not targets:
            message = (
                f"The annotation names {name!r}, which is neither a mesh axis nor in "
                "logical_axes, so that dimension is replicated."
            )
            example = {name: plan.device_mesh.axis_names[-1]}
            fix = f"map it, as in logical_axes={example}, or to None if that is meant."
            yield Finding("unknown-axis", "warning", (), message, fix)
            continue
        winner, axes = next(
            (logical, target)
            for (_, logical), target in choose_logical(plan, group.info.annotation or ()).items()
            if set(axes_of(target)) & set(axes_of(targets[0]))
        )
        message = (
            f"{name!r} maps to {targets[0]!r}, but the rule {winner!r} → {axes!r} won that "
            f"mesh axis, so dimension {dimension} is replicated."
        )
        fix = f"map {name!r} to another axis, or add ({name!r}, None) last in logical_axes."
        yield Finding("repeated-axis", "warning", (), message, fix)


def _unused_rule(plan: "Plan", rule: int, paths: tuple[str, ...] | None) -> Finding:
    patterns = tuple(pattern for pattern, _ in plan.rule_list) if paths is not None else ()
    pattern = plan.rule_list[rule][0]
    message, fix = f"Rule {pattern!r} gives no array its spec.", "remove it."
    matched: tuple[str, ...] = ()
    if paths is not None and (indices := globs.matching(pattern, paths)):
        winner = globs.first_matches(patterns, paths)[indices[0]]
        if winner is not None and winner != rule:
            matched = tuple(paths[index] for index in indices)
            message = f"Rule {pattern!r} never applies: {patterns[winner]!r} matches first."
            fix = f"move it above {patterns[winner]!r}, or remove it."
    elif paths is not None:
        message = f"Rule {pattern!r} matches no leaf."
        fix = _correction(pattern, folding.labels(paths[:2000]))
    return Finding("unused-rule", "warning", matched, message, fix)


def _correction(pattern: str, labels: list[str]) -> str:
    if globs.matching(f"{pattern.rstrip('/')}/*", tuple(labels)):
        return f"a rule must reach the end of a path: write {pattern.rstrip('/') + '/*'!r}."
    depth = len(pattern.replace(".", "/").split("/"))
    near = closest(pattern, {"/".join(label.split("/")[-depth:]) for label in labels})
    return f"did you mean {near!r}? Otherwise remove it." if near else "correct or remove it."
