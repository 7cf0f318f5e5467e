"""The device map: of the plan, of the arrays as they are, or of what would move."""

import ipywidgets as w

from jaxviz.figures import table
from jaxviz.figures.device_map import device_table
from jaxviz.figures.diff import diff_table
from jaxviz.figures.table_html import key_html, table_html
from jaxviz.planning import parsing
from jaxviz.widgets.controls import Controller, Panel, column, named, row
from jaxviz.widgets.session import MOVES, NOW, PLAN

_VIEWS = {
    PLAN: "Where the plan would put the arrays",
    NOW: "Where the arrays are",
    MOVES: "What would move",
}
_MOST_UNFOLDED_ROWS = 1_200


class MapView(Panel):
    tab = "Map"

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        session = self.session
        views = {"options": list(_VIEWS), "tooltips": list(_VIEWS.values())}
        self.view = self.choice("view", "", session.look, w.ToggleButtons, **views)
        self.filter = self.text(
            "filter", "Filter", self._filter, placeholder="filter, such as attn"
        )
        self.by_size = self._checkbox("by_size", "By size")
        self.unfold = self._checkbox("unfold", "Unfold")
        self.grid, self.key = named(w.HTML(), "grid"), named(w.HTML(), "key")
        controls = row(self.view, self.filter, self.by_size, self.unfold)
        self.box = column(controls, self.grid, self.key, name="map")

    def refresh(self) -> None:
        session, options = self.session, self.session.options
        self.view.value = session.state.view
        self.show_text(self.filter, options.only)
        self.by_size.value, self.unfold.value = options.by_size, options.unfold
        for control in (self.filter, self.by_size, self.unfold):
            control.disabled = session.state.view == MOVES
        if session.state.view == MOVES:
            drawn = diff_table(session.now.placement, session.preview.placement, terse=True)
        else:
            most = _MOST_UNFOLDED_ROWS if options.unfold else table.MOST_FOLDED_ROWS
            arranged = (most, options.only, options.by_size)
            drawn = device_table(session.shown.placement, session.rows, *arranged, terse=True)
        self.grid.value = table_html(drawn, session.subject.numbers, set(session.reach.paths))
        self.key.value = key_html(drawn)

    def click_row(self, number: int | None) -> None:
        paths = self.session.subject.placement.paths
        if number is not None and number < len(paths):
            self.session.select(paths[number])

    def _filter(self, text: str) -> None:
        self.session.arrange(only=parsing.parse_name(text))

    def _checkbox(self, option: str, label: str) -> w.Checkbox:
        def tick(is_ticked: bool) -> None:
            self.session.arrange(**{option: is_ticked})

        return self.choice(option.replace("_", "-"), label, tick, w.Checkbox, indent=False)
