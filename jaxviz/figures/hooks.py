"""The picture that each record shows when it ends a notebook cell."""

from collections.abc import Callable
from typing import Any

from jaxviz.checks.function import FunctionReport
from jaxviz.checks.out_shardings import SpecsReport
from jaxviz.checks.report import Report
from jaxviz.checks.transfers import TransferReport
from jaxviz.cluster.launch import LaunchReport
from jaxviz.compiler.result import DryRun
from jaxviz.display import mimebundle, picture
from jaxviz.figures import cards, theme
from jaxviz.figures.candidates import draw_candidates
from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.launch import draw_launch
from jaxviz.figures.layout import draw_layout
from jaxviz.figures.memory import draw_memory
from jaxviz.figures.mismatches import draw_differences
from jaxviz.figures.traffic import draw_sources, draw_traffic
from jaxviz.figures.transfers import draw_transfers
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.machine import Machine
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.search.sweep import Sweep

_DRY_RUN_VIEWS: dict[str, Callable[[DryRun], theme.Drawing]] = {
    "memory": lambda run: draw_memory(run.placement, run.hardware, run),
    "traffic": draw_traffic,
    "sources": draw_sources,
}


def register() -> None:
    mimebundle.register(Placement, _as_figure(lambda placement: draw_device_map(placement)[0]))
    mimebundle.register(Leaf, _as_figure(draw_layout))
    mimebundle.register(Report, _as_html(cards.report_card))
    mimebundle.register(Plan, _as_html(cards.plan_card))
    for record in (Machine, Hardware, Sweep):
        mimebundle.register(record, _as_html(cards.facts_card))
    mimebundle.register(DryRun, _as_html(cards.dry_run_card))
    mimebundle.register(SpecsReport, _as_html(cards.specs_card))
    picture.register(DryRun, lambda run, view: theme.Figure(_DRY_RUN_VIEWS[view](run)))
    picture.register(
        Sweep, lambda sweep: theme.Figure(draw_candidates(sweep)[0]) if sweep.candidates else None
    )
    picture.register(LaunchReport, lambda report: theme.Figure(draw_launch(report)))
    picture.register(TransferReport, lambda report: theme.Figure(draw_transfers(report)))
    picture.register(
        FunctionReport,
        lambda report: theme.Figure(draw_differences(report)) if report._differences else None,
    )


def _as_figure(draw: Callable[[Any], theme.Drawing]) -> Callable[[Any], dict[str, Any]]:
    return lambda record: theme.Figure(draw(record))._repr_mimebundle_()


def _as_html(card: Callable[[Any], str]) -> Callable[[Any], dict[str, Any]]:
    return lambda record: {"text/html": cards.STYLE + card(record)}
