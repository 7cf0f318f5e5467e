"""What is wrong with the arrays and the plan, and the button that repairs it."""

from collections.abc import Sequence

import ipywidgets as w

from jaxviz.checks.report import Finding, Report
from jaxviz.checks.tree import check
from jaxviz.figures import cards
from jaxviz.planning.memory import state_findings
from jaxviz.widgets.controls import Controller, Panel, row, show_if
from jaxviz.widgets.session import NOW


class Findings(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.list = w.HTML().add_class("jv-findings")
        self.repair = self.button(
            "repair",
            "Repair",
            self._repair,
            icon="wrench",
            tooltip="Take the nearest plan that passes",
        )
        self.box = w.VBox([row(self.list, self.repair, name="verdict"), self.message])

    def refresh(self) -> None:
        plan = self.session.plan
        report = plan.check(self.session.source)
        passed = cards.notice("\n".join(["The plan fits every leaf's shape.", *plan.changes]), "ok")
        findings = dict.fromkeys([*report.findings, *self._on_hardware()])
        self.list.value = self._present_faults() + (
            cards.report_card(Report(list(findings))) if findings else passed
        )
        show_if(self.repair, not report.ok)

    def _on_hardware(self) -> Sequence[Finding]:
        forecast = self.session.forecast
        run = forecast.run_for(self.session.plan)
        return run.findings if run else state_findings(self.session.preview, forecast.hardware)

    def _present_faults(self) -> str:
        """What is wrong with the arrays as they are, while those are drawn."""
        findings = check(self.session.now).findings if self.session.view == NOW else ()
        return cards.report_card(Report(findings)) if findings else ""

    def _repair(self) -> None:
        self.session.edit(self.session.plan.repair(self.session.source))
