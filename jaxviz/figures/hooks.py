"""The words, the card and the figures with which each record shows itself."""

from collections.abc import Callable
from typing import Any

from jaxviz.checks.function import FunctionReport
from jaxviz.checks.out_shardings import SpecsReport
from jaxviz.checks.report import Report
from jaxviz.checks.transfers import TransferReport
from jaxviz.cluster.launch import LaunchReport
from jaxviz.compiler.comparison import Comparison
from jaxviz.compiler.listing import Line, Listing
from jaxviz.compiler.result import DryRun
from jaxviz.display import mimebundle, pictures, wording
from jaxviz.figures import candidate_facts, cards, facts, source_rows, source_view, theme
from jaxviz.figures.candidates import draw_candidates
from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.launch import draw_launch, launch_card, launch_text
from jaxviz.figures.layout import draw_layout
from jaxviz.figures.memory import draw_memory
from jaxviz.figures.mismatches import draw_mismatches
from jaxviz.figures.peak import draw_peak
from jaxviz.figures.theme import Figure
from jaxviz.figures.timeline import draw_timeline
from jaxviz.figures.traffic import draw_sources, draw_traffic
from jaxviz.figures.transfers import draw_transfers
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.machine import Machine
from jaxviz.hardware.timing import Timing
from jaxviz.models.step import TrainingStep
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.search.results import Candidate, Sweep

_DRY_RUN_VIEWS: dict[str, Callable[[DryRun], theme.Drawing]] = {
    "memory": lambda run: draw_memory(run.placement, run.hardware, run),
    "timeline": draw_timeline,
    "peak": draw_peak,
    "traffic": draw_traffic,
    "sources": draw_sources,
}


def register() -> None:
    for record in (Machine, Hardware, Timing, TrainingStep):
        wording.register(record, facts.facts_text)
    wording.register(Report, facts.report_text)
    wording.register(LaunchReport, launch_text)
    wording.register(TransferReport, facts.transfers_text)
    wording.register(DryRun, facts.dry_run_text)
    wording.register(Comparison, lambda c: f"{facts.facts_text(c)}\n\n{facts.report_text(c)}")
    wording.register(Listing, source_rows.listing_text)
    wording.register(Line, source_rows.line_text)
    wording.register(Sweep, candidate_facts.sweep_text)
    wording.register(Candidate, candidate_facts.candidate_line)

    mimebundle.register(Placement, lambda placement: _as_figure(draw_device_map(placement)))
    mimebundle.register(Leaf, lambda leaf: _as_figure(draw_layout(leaf)))
    mimebundle.register(Report, _as_html(cards.report_card))
    mimebundle.register(LaunchReport, _as_html(launch_card))
    mimebundle.register(Plan, _as_html(cards.plan_card))
    for result in (Machine, Hardware, Timing, Sweep, TrainingStep):
        mimebundle.register(result, _as_html(cards.facts_card))
    mimebundle.register(DryRun, _as_html(_dry_run_card))
    mimebundle.register(Comparison, _as_html(lambda c: cards.facts_card(c) + cards.report_card(c)))
    mimebundle.register(Listing, _as_html(source_view.source_html))
    mimebundle.register(Line, _as_html(source_view.line_html))
    mimebundle.register(SpecsReport, _as_html(cards.specs_card))

    pictures.register(DryRun, _dry_run_pictures)
    pictures.register(Sweep, lambda s: [Figure(draw_candidates(s)[0])] if s.candidates else [])
    pictures.register(LaunchReport, lambda report: [Figure(draw_launch(report))])
    pictures.register(TransferReport, lambda report: [Figure(draw_transfers(report))])
    pictures.register(
        FunctionReport, lambda r: [Figure(draw_mismatches(r))] if r.mismatches else []
    )


def _dry_run_card(run: DryRun) -> str:
    return cards.dry_run_card(run) + source_view.folded_html(run.listing())


def _dry_run_pictures(run: DryRun, *views: str) -> list[Figure]:
    usual = ["memory", "peak"] if run.fits is False else ["memory"]
    if run.collectives:
        usual += ["traffic", "sources"]
    return [Figure(_DRY_RUN_VIEWS[view](run)) for view in views or usual]


def _as_figure(drawing: theme.Drawing) -> dict[str, Any]:
    return Figure(drawing)._repr_mimebundle_()


def _as_html(card: Callable[[Any], str]) -> Callable[[Any], dict[str, Any]]:
    return lambda record: {"text/html": cards.STYLE + card(record)}
