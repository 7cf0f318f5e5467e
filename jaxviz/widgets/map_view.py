"""The device map, of the arrays as they are, as planned, or of what would move."""

import ipywidgets as w

from jaxviz.figures.device_map import draw_device_map
from jaxviz.figures.diff import draw_diff
from jaxviz.placement import folding
from jaxviz.placement.rows import LeafRow
from jaxviz.planning import parsing
from jaxviz.widgets.controls import Controller, Panel, column, row
from jaxviz.widgets.plot import Plot
from jaxviz.widgets.session import MOVES, NOW, PLAN

_VIEWS = {
    NOW: "Where the arrays are",
    PLAN: "Where the plan would put them",
    MOVES: "What would move",
}


class MapView(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.rows: list[LeafRow] = []
        self._only = ""
        self.view = self.choice(
            "view",
            self._look,
            w.ToggleButtons,
            options=list(_VIEWS),
            tooltips=list(_VIEWS.values()),
        )
        self.filter = self.text("filter", self._filter, placeholder="filter, such as attn")
        self.unfold = self.choice(
            "unfold", lambda _: None, w.Checkbox, description="Unfold", indent=False
        )
        self.plot = Plot(self.callback(self._select))
        controls = row(self.view, self.filter, self.unfold)
        self.box = column(controls, self.message, column(self.plot, name="scroll"), name="map")

    @property
    def selected_row(self) -> LeafRow:
        """The row of the selected leaf, or one of its own if a filter hides it."""
        leaf = self.session.leaf
        alone = LeafRow(folding.escape(leaf.path), (leaf.path,), leaf.info, leaf.tied_to, "")
        return next((row for row in self.rows if leaf.path in row.paths), alone)

    def refresh(self) -> None:
        session = self.session
        self.view.value = session.view
        self.filter.disabled = self.unfold.disabled = session.view == MOVES
        drawing, self.rows = draw_device_map(
            session.shown,
            fold=not self.unfold.value,
            only=self._only,
            compact=True,
            selected=session.selected,
        )
        if session.view == MOVES:
            self.plot.draw(*draw_diff(session.now, session.preview, compact=True))
        else:
            self.plot.draw(drawing, [row.paths[0] for row in self.rows])

    def _look(self, view: str) -> None:
        self.session.view = view

    def _filter(self, text: str) -> None:
        self._only = parsing.parse_name(text)

    def _select(self, path: str) -> None:
        if path in self.session.source:
            self.session.selected = path
