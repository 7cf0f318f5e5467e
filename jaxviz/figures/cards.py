"""Reports, plans and machines as HTML. All text is escaped on its way in."""

import html
import itertools
from collections.abc import Iterable
from importlib.resources import files

from jaxviz.checks.out_shardings import SpecsReport
from jaxviz.checks.report import Report
from jaxviz.compiler.result import DryRun
from jaxviz.figures.facts import facts, ignored_text
from jaxviz.placement.specs import format_spec
from jaxviz.planning.plan import Plan
from jaxviz.text import printable

STYLE = f"<style>{files(__package__).joinpath('style.css').read_text(encoding='utf-8')}</style>"
_MOST_FINDINGS, _MOST_ROWS = 30, 100


def text(content: str) -> str:
    """MathJax typesets what lies between delimiters, unless tags interrupt them."""
    escaped = html.escape(printable(content))
    return escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def notice(content: str, tone: str = "note") -> str:
    """One message; `tone` is a severity or "ok"."""
    return f'<div class="jv-notice jv-{tone}" role="status">{text(content)}</div>'


def report_card(report: Report) -> str:
    cards = [
        f'<div class="jv-notice jv-{finding.severity}"><b>{finding.severity}</b> '
        f"<code>{text(finding.code)}</code> {text(finding.where)}\n"
        f"{text(finding.message)}\n<b>Fix:</b> {text(finding.fix)}</div>"
        for finding in report.findings[:_MOST_FINDINGS]
    ]
    if (rest := len(report.findings) - _MOST_FINDINGS) > 0:
        cards.append(notice(f"And {rest:,} more; print the report to see them all."))
    if not cards:
        cards.append(notice("No other findings." if report.ignored else "No findings.", "ok"))
    if report.ignored:
        cards.append(notice("\n".join(ignored_text(report))))
    return "".join(cards)


class SpecTable:
    """Shows a report's table with the faulty rows marked, but no word on how to mend them."""

    def __init__(self, report: SpecsReport) -> None:
        self._report = report

    def _repr_html_(self) -> str:
        return STYLE + specs_table(self._report)


def specs_card(report: SpecsReport) -> str:
    return report_card(report) + specs_table(report)


def specs_table(report: SpecsReport) -> str:
    """The tree and its specs side by side. Of a long tree, only the faults."""
    pairs = report.pairs
    shown = pairs if len(pairs) <= _MOST_ROWS else [p for p in pairs if p.faulty][:_MOST_ROWS]
    cells = ["<b>Path</b><b>In the tree</b><b>In the specs</b>"]
    for pair in shown:
        mark, style = ("▲ ", ' class="jv-faulty"') if pair.faulty else ("", "")
        columns = (mark + (pair.path or "(root)"), pair.in_tree, pair.in_specs)
        cells += (f"<span{style}>{text(column)}</span>" for column in columns)
    if len(shown) < len(pairs):
        cells.append(f"<i>{len(pairs) - len(shown):,} more rows</i>")
    return f'<div class="jv-facts jv-pairs">{"".join(cells)}</div>'


def plan_card(plan: Plan) -> str:
    rows = [("Mesh", str(plan.device_mesh))]
    rows += [(pattern, format_spec(spec)) for pattern, spec in plan.rule_list[:_MOST_ROWS]]
    if len(plan.rule_list) > _MOST_ROWS:
        rows.append(("…", f"{len(plan.rule_list) - _MOST_ROWS:,} more rules"))
    if plan.logical_axes:
        rows.append(("Logical axes", _logical_axes(plan)))
    rows.append(("Anything else", "its Flax annotation, or replicated"))
    return _table(rows) + (notice("\n".join(plan.changes)) if plan.changes else "")


def _logical_axes(plan: Plan) -> str:
    """Neighbours with the same mesh axes stand together. The order matters, so it stays."""
    groups = []
    for axes, pairs in itertools.groupby(plan.logical_axes, key=lambda pair: pair[1]):
        groups.append(f"{', '.join(name for name, _ in pairs)} → {axes!r}")
    return "; ".join(groups)


def facts_card(record: object) -> str:
    return _table(facts(record))


def dry_run_card(run: DryRun) -> str:
    return facts_card(run) + (report_card(run) if run.findings or run.ignored else "")


def _table(rows: Iterable[tuple[str, str]]) -> str:
    cells = "".join(f"<b>{text(name)}</b><span>{text(value)}</span>" for name, value in rows)
    return f'<div class="jv-facts">{cells}</div>'
