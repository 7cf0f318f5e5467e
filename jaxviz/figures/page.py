"""One HTML page for a saved record. It carries all that it needs, and may fetch nothing."""

import html
from collections.abc import Iterator

import plotly.io as pio
from plotly.offline import get_plotlyjs

from jaxviz.checks.tree import check
from jaxviz.compiler.redaction import for_export
from jaxviz.compiler.result import DryRun
from jaxviz.display import pictures
from jaxviz.figures import cards, theme
from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.mesh_map import draw_mesh_map
from jaxviz.figures.source_view import source_html
from jaxviz.placement.records import Placement
from jaxviz.planning.plan import Plan
from jaxviz.text import printable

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
