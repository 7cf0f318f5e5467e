"""The Step tab: a dry run of the plan, seen through the step's source or in figures."""

from collections.abc import Callable
from functools import partial

import ipywidgets as w

from jaxviz.compiler.listing import Listing
from jaxviz.compiler.records import Value
from jaxviz.compiler.result import DryRun
from jaxviz.figures import cards, source_rows, theme
from jaxviz.figures.layout import draw_layout
from jaxviz.figures.memory import draw_memory
from jaxviz.figures.peak import draw_peak
from jaxviz.figures.source_view import source_html
from jaxviz.figures.timeline import draw_timeline
from jaxviz.figures.traffic import draw_traffic
from jaxviz.hardware import hosts
from jaxviz.widgets.compile_tab import CompileTab
from jaxviz.widgets.controls import (
    Controller,
    column,
    mark_if,
    named,
    reveal_if,
    row,
    show_choices,
    show_if,
)
from jaxviz.widgets.plot import Plot
from jaxviz.widgets.subject import NO_STEP

STEP = "Step"
_SOURCE, _SUMMARY = "Source", "Summary"
_ABOVE_SOURCE = 200  # The pixels that the timeline, or a value's shards, take.
_VIEWS: dict[str, Callable[[DryRun], theme.Drawing]] = {
    _SOURCE: partial(draw_timeline, height=_ABOVE_SOURCE),
    "Peak": partial(draw_peak, height=460),
    "Traffic": draw_traffic,
    _SUMMARY: lambda run: draw_memory(run.placement, run.hardware, run),
}
_MOST_VALUES = 50


class StepTab(CompileTab):
    tab = STEP

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._listed: tuple[DryRun, Listing] | None = None
        self._values: tuple[Value, ...] = ()  # Those of the line that was last opened.
        self._value: int | None = None
        self.start = self.button("dry-run", "Dry run", self._dry_run)
        self.view = self.choice("step-view", "", lambda _: None, w.ToggleButtons, options=[*_VIEWS])
        self.values = self.choice("values", "Show", self._choose_value)
        self.plot, self.source, self.facts = Plot(), named(w.HTML(), "source-box"), w.HTML()
        self.result = column(self.plot, self.source, self.facts, name="result")
        controls = row(self.start, self.stop, self.view, self.progress, self.values)
        self.box = column(controls, self.result, name="forecast")

    def click_row(self, number: int | None) -> None:
        self._values = ()
        if self._listed and number is not None and number < len(self._listed[1]):
            self._values = self._listed[1][number].values[:_MOST_VALUES]
        self._value = 0 if self._values else None

    def refresh(self) -> None:
        state = self.session.state
        current = self.forecast.run_for(state)
        # After an edit the last run stays on show, marked as outdated.
        run = current or (self.forecast.last_run[1] if self.forecast.last_run else None)
        view = self.view.value if run else None
        if run and view == _SOURCE:
            self._list(run)
        has_values = view == _SOURCE and bool(self._values)
        is_settled = run is current and self.worker is None
        self.show_progress(self.start, run is not current, self._hint(view))
        self.start.disabled = self.worker is not None
        reveal_if(self.view, run is not None)
        show_if(self.values, has_values and is_settled)
        show_if(self.progress, not (has_values and is_settled))
        show_if(self.source, view == _SOURCE)
        choices = [(_describe(value), number) for number, value in enumerate(self._values)]
        show_choices(self.values, [("Memory through the step", None), *choices], self._value)
        if run is None:
            self.plot.draw(draw_memory(self.session.preview.placement, state.hardware, None))
        elif has_values and self._value is not None:
            self.plot.draw(_draw_value(self._values[self._value]))
        else:
            self.plot.draw(_VIEWS[self.view.value](run))
        self.facts.value = cards.facts_card(run) if view == _SUMMARY else ""
        mark_if(self.result, "outdated", run is not current)

    def _list(self, run: DryRun) -> None:
        """Once for each run, so that the lines that the user has opened stay open."""
        if self._listed is None or self._listed[0] is not run:
            self._listed = (run, run.listing())
            self.source.value = source_html(self._listed[1])
            self.click_row(None)

    def _hint(self, view: str | None) -> str:
        state = self.session.state
        if view == _SOURCE and self._listed:
            return " ".join(source_rows.summary(self._listed[1])[:1])
        hint = hosts.describe(state.plan.device_mesh, state.hardware) if state.hardware else ""
        return hint if state.subject.can_compile else f"{hint} {NO_STEP}".strip()

    def _choose_value(self, number: int | None) -> None:
        self._value = number

    def _dry_run(self) -> None:
        state = self.session.with_step()
        self.in_background(lambda: self.forecast.dry_run(state, self.stopping))


def _describe(value: Value) -> str:
    where = ", ".join(filter(None, (value.scope, value.phase)))
    return f"{value.operation} {value.info.type_text} {where}".strip()


def _draw_value(value: Value) -> theme.Drawing:
    """As tall as the timeline that it replaces, so that the source below stays where it is."""
    drawing = draw_layout(value.leaf, most=5)
    drawing["layout"]["height"] = _ABOVE_SOURCE
    return drawing
