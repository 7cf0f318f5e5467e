"""A tree beside its specs, with the faulty rows marked but no word on how to mend them."""

from typing import cast

from jaxviz.checks.out_shardings import SpecsReport
from jaxviz.checks.report import Report
from jaxviz.figures import cards


class SpecTable:
    """The table of a report from `check_specs`."""

    def __init__(self, report: Report) -> None:
        self._report = cast(SpecsReport, report)

    def _repr_html_(self) -> str:
        return cards.STYLE + cards.specs_table(self._report)
