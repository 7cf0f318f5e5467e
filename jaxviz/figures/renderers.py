"""The words, card and figures with which each record shows itself, in a notebook or on a page."""

import html
from collections.abc import Callable, Iterator
from typing import Any

import plotly.io as pio
from plotly.offline import get_plotlyjs

from jaxviz.checks.function import FunctionReport
from jaxviz.checks.report import Report
from jaxviz.checks.specs import SpecsReport
from jaxviz.checks.transfers import TransferReport
from jaxviz.checks.tree import check
from jaxviz.cluster.launch import LaunchReport
from jaxviz.display import mimebundle, pictures, wording
from jaxviz.figures import candidates, cards, listing, theme
from jaxviz.figures.bars import draw_memory
from jaxviz.figures.candidates import draw_candidates
from jaxviz.figures.checks import (
    draw_launch,
    draw_mismatches,
    draw_transfers,
    launch_card,
    launch_text,
)
from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.layout import draw_layout, draw_mesh_map
from jaxviz.figures.listing import source_html
from jaxviz.figures.step import draw_peak, draw_sources, draw_timeline, draw_traffic
from jaxviz.figures.theme import Figure
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.machine import Machine
from jaxviz.models.training_step import TrainingStep
from jaxviz.placement.records import Leaf, Placement
from jaxviz.planning.plan import Plan
from jaxviz.steps.comparison import Comparison
from jaxviz.steps.cost import Timing
from jaxviz.steps.listing import Line, Listing
from jaxviz.steps.redaction import for_export
from jaxviz.steps.run import DryRun
from jaxviz.steps.search.results import Candidate, Sweep
from jaxviz.text import printable

_DRY_RUN_VIEWS: dict[str, Callable[[DryRun], theme.Drawing]] = {
    "memory": lambda run: draw_memory(run.placement, run.hardware, run),
    "timeline": draw_timeline,
    "peak": draw_peak,
    "traffic": draw_traffic,
    "sources": draw_sources,
}


def register() -> None:
    for record in (Machine, Hardware, Timing, TrainingStep):
        wording.register(record, cards.facts_text)
    wording.register(Report, cards.report_text)
    wording.register(LaunchReport, launch_text)
    wording.register(TransferReport, cards.transfers_text)
    wording.register(DryRun, cards.dry_run_text)
    wording.register(Comparison, lambda c: f"{cards.facts_text(c)}\n\n{cards.report_text(c)}")
    wording.register(Listing, listing.listing_text)
    wording.register(Line, listing.line_text)
    wording.register(Sweep, candidates.sweep_text)
    wording.register(Candidate, candidates.candidate_line)

    mimebundle.register(Placement, lambda placement: _as_figure(draw_device_map(placement)))
    mimebundle.register(Leaf, lambda leaf: _as_figure(draw_layout(leaf)))
    mimebundle.register(Report, _as_html(cards.report_card))
    mimebundle.register(LaunchReport, _as_html(launch_card))
    mimebundle.register(Plan, _as_html(cards.plan_card))
    for result in (Machine, Hardware, Timing, Sweep, TrainingStep):
        mimebundle.register(result, _as_html(cards.facts_card))
    mimebundle.register(DryRun, _as_html(_dry_run_card))
    mimebundle.register(Comparison, _as_html(lambda c: cards.facts_card(c) + cards.report_card(c)))
    mimebundle.register(Listing, _as_html(listing.source_html))
    mimebundle.register(Line, _as_html(listing.line_html))
    mimebundle.register(SpecsReport, _as_html(cards.specs_card))

    pictures.register(DryRun, _dry_run_pictures)
    pictures.register(Sweep, lambda s: [Figure(draw_candidates(s)[0])] if s.candidates else [])
    pictures.register(LaunchReport, lambda report: [Figure(draw_launch(report))])
    pictures.register(TransferReport, lambda report: [Figure(draw_transfers(report))])
    pictures.register(
        FunctionReport, lambda r: [Figure(draw_mismatches(r))] if r.mismatches else []
    )


def _dry_run_card(run: DryRun) -> str:
    return cards.dry_run_card(run) + listing.folded_html(run.listing())


def _dry_run_pictures(run: DryRun, *views: str) -> list[Figure]:
    usual = ["memory", "peak"] if run.fits is False else ["memory"]
    if run.collectives:
        usual += ["traffic", "sources"]
    return [Figure(_DRY_RUN_VIEWS[view](run)) for view in views or usual]


def _as_figure(drawing: theme.Drawing) -> dict[str, Any]:
    return Figure(drawing)._repr_mimebundle_()


def _as_html(card: Callable[[Any], str]) -> Callable[[Any], dict[str, Any]]:
    return lambda record: {"text/html": cards.STYLE + card(record)}


_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
# Every page starts so, which tells an earlier one from a file that must not be replaced.
START = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
)
_CSS = f"""
:root {{ color-scheme: light dark; --jp-content-font-color1: CanvasText; --listing-height: none; }}
body {{ max-width: 1040px; margin: 16px auto; padding: 0 16px; font-family: {theme.SANS}; }}
h1 {{ font-size: 18px; overflow-wrap: anywhere; }}
section {{ margin: 18px 0; }}
"""


def page(record: DryRun | Placement | Plan, title: str) -> str:
    name = html.escape(printable(title))
    body = "\n".join(f"<section>{part}</section>" for part in _parts(record))
    return (
        f"{START}<title>{name}</title>{cards.STYLE}<style>{_CSS}</style>\n"
        f"<script>{get_plotlyjs()}</script></head>\n"
        f"<body><h1>{name}</h1>\n{body}</body></html>\n"
    )


def _parts(record: DryRun | Placement | Plan) -> Iterator[str]:
    if isinstance(record, Plan):
        yield cards.plan_card(record)
        yield _plot(draw_mesh_map(record.device_mesh, None))
    elif isinstance(record, Placement):
        if record.devices and not record.planned:
            yield cards.report_card(check(record))
        yield _plot(draw_device_map(record))
    else:
        record = for_export(record)
        yield cards.dry_run_card(record)
        yield from (_plot(x.to_dict()) for x in pictures(record, "memory", "timeline", "peak"))
        yield source_html(record.listing())
        if record.collectives:
            yield from (_plot(x.to_dict()) for x in pictures(record, "traffic", "sources"))
        yield _plot(draw_device_map(record.placement))


def _plot(drawing: theme.Drawing) -> str:
    return pio.to_html(
        theme.with_page_ink(drawing),
        config=theme.CONFIG | {"responsive": True},
        include_plotlyjs=False,
        full_html=False,
        validate=False,
    )
