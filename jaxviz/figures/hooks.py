"""The words, the card and the figures with which each record shows itself."""

from collections.abc import Callable
from typing import Any

from jaxviz.checks.function import FunctionReport
from jaxviz.checks.out_shardings import SpecsReport
from jaxviz.checks.report import Report
from jaxviz.checks.transfers import TransferReport
from jaxviz.cluster.launch import LaunchReport
from jaxviz.compiler.result import DryRun
from jaxviz.display import mimebundle, pictures, wording
from jaxviz.figures import cards, facts, theme
from jaxviz.figures.candidates import draw_candidates
from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.launch import draw_launch, launch_card, launch_text
from jaxviz.figures.layout import draw_layout
from jaxviz.figures.memory import draw_memory
from jaxviz.figures.mismatches import draw_mismatches
from jaxviz.figures.theme import Figure
from jaxviz.figures.traffic import draw_sources, draw_traffic
from jaxviz.figures.transfers import draw_transfers
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.machine import Machine
from jaxviz.models.step import TrainingStep
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.search.sweep import Sweep

_DRY_RUN_VIEWS: dict[str, Callable[[DryRun], theme.Drawing]] = {
    "memory": lambda run: draw_memory(run.placement, run.hardware, run),
    "traffic": draw_traffic,
    "sources": draw_sources,
}


def register() -> None:
    for record in (Machine, Hardware, TrainingStep):
        wording.register(record, facts.facts_text)
    wording.register(Report, facts.report_text)
    wording.register(LaunchReport, launch_text)
    wording.register(TransferReport, facts.transfers_text)
    wording.register(DryRun, facts.dry_run_text)
    wording.register(Sweep, facts.sweep_text)

    mimebundle.register(Placement, lambda placement: _as_figure(draw_device_map(placement)[0]))
    mimebundle.register(Leaf, lambda leaf: _as_figure(draw_layout(leaf)))
    mimebundle.register(Report, _as_html(cards.report_card))
    mimebundle.register(LaunchReport, _as_html(launch_card))
    mimebundle.register(Plan, _as_html(cards.plan_card))
    for result in (Machine, Hardware, Sweep, TrainingStep):
        mimebundle.register(result, _as_html(cards.facts_card))
    mimebundle.register(DryRun, _as_html(cards.dry_run_card))
    mimebundle.register(SpecsReport, _as_html(cards.specs_card))

    pictures.register(DryRun, _dry_run_pictures)
    pictures.register(Sweep, lambda s: [Figure(draw_candidates(s)[0])] if s.candidates else [])
    pictures.register(LaunchReport, lambda report: [Figure(draw_launch(report))])
    pictures.register(TransferReport, lambda report: [Figure(draw_transfers(report))])
    pictures.register(
        FunctionReport, lambda r: [Figure(draw_mismatches(r))] if r.mismatches else []
    )


def _dry_run_pictures(run: DryRun, *views: str) -> list[Figure]:
    usual = list(_DRY_RUN_VIEWS) if run.collectives else ["memory"]
    return [Figure(_DRY_RUN_VIEWS[view](run)) for view in views or usual]


def _as_figure(drawing: theme.Drawing) -> dict[str, Any]:
    return Figure(drawing)._repr_mimebundle_()


def _as_html(card: Callable[[Any], str]) -> Callable[[Any], dict[str, Any]]:
    return lambda record: {"text/html": cards.STYLE + card(record)}
