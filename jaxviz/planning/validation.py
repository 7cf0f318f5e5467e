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
from jaxviz.planning import assignment
from jaxviz.planning.memory import fraction_findings, state_findings
from jaxviz.text import closest

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


# Explaining an unused rule takes a pass over the paths, so only so many get one.
_EXPLAINED_RULES = 20


def check(plan: "Plan", placement: Placement, hardware: Hardware | None = None) -> Report:
    groups, paths = assignment.assign(plan, placement), placement.paths
    findings = []
    for group in groups:
        faults = spec_findings((), group.info.shape, group.spec, plan.device_mesh.sizes)
        for finding in (*faults, *_annotation_findings(plan, group)):
            findings.append(replace(finding, paths=tuple(paths[index] for index in group.members)))
    unused = sorted(set(range(len(plan.rule_list))) - {group.rule for group in groups})
    idle = [_explain_unused(plan, rule, paths) for rule in unused[:_EXPLAINED_RULES]]
    idle += [_unused(plan.patterns[rule]) for rule in unused[_EXPLAINED_RULES:]]
    excess = []
    if hardware:
        preview = assignment.preview(plan, placement)
        held = sum(preview.bytes_per_mesh.values())
        excess += state_findings(preview, hardware)
        # A custom capacity may already be JAX's share, unless it comes with a fraction.
        if hardware.memory_fraction:
            excess += fraction_findings("The arrays alone take", held, hardware)
    return Report([*merged(findings), *excess, *idle])


def _annotation_findings(plan: "Plan", group: assignment.Group) -> Iterator[Finding]:
    for dimension, name in assignment.annotation_gaps(plan, group):
        targets = [target for logical, target in assignment.logical_rules(plan) if logical == name]
        if not targets:
            message = (
                f"The annotation names {name!r}, which is neither a mesh axis nor in "
                "logical_axes, so that dimension is replicated."
            )
            example = {name: plan.device_mesh.axis_names[-1]}
            fix = f"map it, as in logical_axes={example}, or to None if that is meant."
            yield Finding("unknown-axis", "warning", (), message, fix)
            continue
        chosen = assignment.choose_logical(plan, group.info.annotation or ())
        wanted = set(axes_of(targets[0]))
        (_, winner), axes = next(pair for pair in chosen.items() if wanted & set(axes_of(pair[1])))
        message = (
            f"{name!r} maps to {targets[0]!r}, but the rule {winner!r} → {axes!r} won that "
            f"mesh axis, so dimension {dimension} is replicated."
        )
        fix = f"map {name!r} to another axis, or add ({name!r}, None) last in logical_axes."
        yield Finding("repeated-axis", "warning", (), message, fix)


def _unused(
    pattern: str,
    fault: str = "gives no array its spec",
    fix: str = "remove it.",
    paths: tuple[str, ...] = (),
) -> Finding:
    return Finding("unused-rule", "warning", paths, f"Rule {pattern!r} {fault}.", fix)


def _explain_unused(plan: "Plan", rule: int, paths: tuple[str, ...]) -> Finding:
    pattern = plan.patterns[rule]
    matched = globs.matching(pattern, paths)
    if not matched:
        return _unused(pattern, "matches no leaf", _correction(pattern, paths))
    winner = plan.patterns[globs.first_matches(plan.patterns, paths)[matched[0]] or 0]
    if winner == pattern:
        return _unused(pattern)
    fault, fix = (
        f"never applies: {winner!r} matches first",
        f"move it above {winner!r}, or remove it.",
    )
    return _unused(pattern, fault, fix, tuple(paths[index] for index in matched))


def _correction(pattern: str, paths: tuple[str, ...]) -> str:
    labels = folding.labels(paths[:2000])
    if globs.matching(f"{pattern.rstrip('/')}/*", tuple(labels)):
        return f"a rule must reach the end of a path: write {pattern.rstrip('/') + '/*'!r}."
    depth = len(pattern.replace(".", "/").split("/"))
    near = closest(pattern, {"/".join(label.split("/")[-depth:]) for label in labels})
    return f"did you mean {near!r}? Otherwise remove it." if near else "correct or remove it."
