"""The mesh, the checks and the pictures that several exercises share."""

from collections.abc import Mapping
from typing import Any

from jaxviz.checks.report import Finding
from jaxviz.compiler import dry_run as compiled
from jaxviz.compiler.result import DryRun
from jaxviz.figures.device_map import draw_device_map, fullest
from jaxviz.figures.side_by_side import Panel, draw_side_by_side
from jaxviz.figures.theme import Figure
from jaxviz.hardware import machine
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises.exercise import WrongAnswer, require

MESH = {"data": 4, "model": 2}
DEVICES = 8


def simulated() -> list[Any]:
    """Exercises avoid accelerators, so that everyone in a room gets the same verdict."""
    return list(machine.setup(DEVICES).simulated[:DEVICES])


def device_map(placement: Placement, only: str | None = None) -> Figure:
    return Figure(draw_device_map(placement, only=only))


def side_by_side(*panels: Panel) -> Figure:
    caption = "A preview on planned devices. Each shard lists the devices that hold it."
    if any(panel.marked for panel in panels):
        caption += " ✗ marks a shard that differs from the target."
    return Figure(draw_side_by_side(panels, caption))


def described(leaf: Leaf) -> Panel:
    return Panel(leaf, leaf.path, f"{leaf.info.type_text} {leaf.spec}")


def dry_run(fn: Any, *args: Any, **options: Any) -> DryRun:
    """Compile with the CPU compiler, which everyone has. Uncounted traffic fails the answer."""
    run = compiled.dry_run(fn, *args, compiler="cpu", **options)
    if run.is_partial or run.unknown:
        hint = "Not all of the traffic can be counted. Keep collectives out of while and cond."
        raise WrongAnswer(hint, run.figure("sources"))
    return run


def problem(finding: Finding) -> str:
    """A finding without its fix, which is the learner's to find."""
    return f"{finding.where}: {finding.message}" if finding.paths else finding.message


def plan_on(devices: int, mesh: Any, rules: Any) -> Plan:
    require(mesh, Mapping, "the mesh as a dict of axis sizes, such as {'data': 4, 'model': 2}")
    require(rules, Mapping, "the rules as a dict, such as {'kernel': P(None, 'model')}")
    plan = Plan(mesh, rules)
    if (number := plan.device_mesh.size) != devices:
        raise WrongAnswer(f"The axis sizes multiply to {number:,}, and must give {devices:,}.")
    return plan


def preview_within(budget: int, plan: Plan, tree: Any, only: str | None = None) -> Placement:
    """Preview a plan. If it is invalid or over budget, fail the answer and say where to start.

    `only` filters the picture, since optimizer moments repeat their parameters' rows.
    """
    placement, findings = plan.preview(tree), plan.check(tree).findings
    is_over = fullest(placement) > budget
    # A rule that never applies is no reason to fail, but it may be why the plan does.
    if findings and (is_over or findings[0].severity == "error"):
        raise WrongAnswer(problem(findings[0]), device_map(placement, only))
    if is_over:
        devices = len(placement.devices)
        # On a tie take the shortest path, which is the parameter's and not a moment's.
        worst = max(placement, key=lambda x: (x.shard_bytes - x.nbytes / devices, -len(x.path)))
        raise WrongAnswer(
            f"Each device would hold {size(fullest(placement))}, and the budget is {size(budget)}. "
            f"Start with {worst.path}: as {worst.spec} it takes {size(worst.shard_bytes)} a "
            f"device, and each shard exists {worst.info.replicas:,} times.",
            device_map(placement, only),
        )
    return placement
