"""The status line with the tabs under it, and the tab that lists the findings."""

from collections import Counter
from collections.abc import Sequence

import ipywidgets as w

from jaxviz.checks.report import Report
from jaxviz.figures import cards
from jaxviz.figures.device_map import fullest
from jaxviz.figures.step import timing_line
from jaxviz.steps.run import DryRun
from jaxviz.text import count, size
from jaxviz.widgets.controls import Controller, Panel, column, mark_if, named, reveal_if, row
from jaxviz.widgets.session import NOW

FINDINGS = "Findings"
_SIGNS = {"error": "▲", "warning": "●", "note": "✓"}


def reports(controller: Controller) -> dict[str, Report]:
    """What is wrong, under a heading for each thing that was judged."""
    session = controller.session
    run = controller.forecast.run_for(session.state)
    findings = [*session.plan_report.findings, *(run or session.memory_report).findings]
    found = {"The plan": Report(list(dict.fromkeys(findings)))}
    return {"The arrays as they are": session.now.report} | found if _is_now(controller) else found


def _is_now(controller: Controller) -> bool:
    return controller.session.state.view == NOW


class StatusLine(Panel):
    def __init__(self, controller: Controller, tabs: Sequence[str], *beside: w.Widget) -> None:
        super().__init__(controller)
        self.verdict = self.button("verdict", "", lambda: self._open(FINDINGS))
        self.verdict.tooltip = "List the findings"
        self.memory = named(w.HTML(), "memory")
        self.repair = self.button("repair", "Repair", self._repair)
        self.repair.tooltip = "Take the nearest plan that passes its check"
        self.tabs = self.choice("tabs", "", self._open, w.ToggleButtons, options=tabs)
        line = row(self.verdict, self.memory, controller.message, self.repair, name="status")
        self.box = column(line, row(self.tabs, *beside, name="tab-line"))

    def refresh(self) -> None:
        found = Report([f for report in reports(self.controller).values() for f in report.findings])
        numbers = Counter[str](finding.severity for finding in found.findings)
        worst = next(iter(numbers), "note")
        words = count(numbers[worst], worst) if numbers else "No findings"
        if others := numbers.total() - numbers[worst]:
            words += f" +{others}"
        self.verdict.description = f"{_SIGNS[worst]} {words}"
        for severity in _SIGNS:
            mark_if(self.verdict, f"is-{severity}", severity == worst)
        self.memory.value = self._memory()
        reveal_if(self.repair, not self.session.plan_report.ok)
        self.tabs.value = self.controller.tab
        self.controller.show_message(self._what_is_shown())

    def _run(self) -> DryRun | None:
        """A dry run is of the plan, so it says nothing of the arrays as they are."""
        is_now = _is_now(self.controller)
        return None if is_now else self.controller.forecast.run_for(self.session.state)

    def _memory(self) -> str:
        placement, hardware = self.session.shown.placement, self.session.state.hardware
        run = self._run()
        held = run.total_bytes if run else fullest(placement)
        counted = "estimate with the step" if run else "arrays only, no activations"
        if run and run.fit_unknown:
            counted = "fit unknown: see Step, Summary"
        if any(info.status == "invalid" for info in placement.alike):
            counted = "without the invalid leaves"
        if hardware is None:
            return f"<b>{size(held)}</b> a device<br><small>{counted}</small>"
        share = held / hardware.memory_bytes
        tone = "jv-fits" if run and run.fits else "jv-undecided"
        if held > hardware.usable_bytes:
            tone = "jv-over" if share > 1 else "jv-tight"
        meter = f'<u class="{tone}"><u style="width: {min(share, 1):.1%}"></u></u>'
        amount = f"<b>{size(held)}</b> of {size(hardware.memory_bytes)} a device"
        return f"{amount}{meter}<small>{counted}</small>"

    def _what_is_shown(self) -> str:
        run = self._run()
        if run and (timing := run.timing):
            microbatches = run.workload.microbatches if run.workload else 1
            split = f" In {microbatches:,} microbatches." if microbatches > 1 else ""
            return f"{timing_line(timing)}{split} Compiled, not run."
        placement = self.session.shown.placement
        where = f"{count(len(placement), 'leaf')} on {placement.roster}"
        is_abstract = any(info.abstract for info in self.session.subject.placement.alike)
        if not _is_now(self.controller):
            return f"A preview of {where}." + ("" if is_abstract else " Place copies them there.")
        if is_abstract:
            return f"{where}. They are abstract: sizes are computed, not allocated."
        return f"{where}, as they are now."

    def _open(self, tab: str) -> None:
        self.controller.tab = tab

    def _repair(self) -> None:
        self.session.edit(self.session.plan.repair(self.session.subject.placement))
        self.controller.say(" ".join(self.session.plan.changes), "ok")


class FindingsTab(Panel):
    tab = FINDINGS

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.box = named(w.HTML(), "findings")

    def refresh(self) -> None:
        parts = []
        for heading, report in reports(self.controller).items():
            parts.append(f"<h4>{heading}</h4>{cards.report_card(report)}")
        if changes := self.session.plan.changes:
            parts.append(cards.notice("\n".join(changes)))
        if not self.controller.forecast.run_for(self.session.state):
            parts.append(cards.notice("Not checked: what your step does. A dry run does that."))
        self.box.value = "".join(parts)
