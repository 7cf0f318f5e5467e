"""The selected row: its spec, a choice of axes for each dimension, and its info."""

from functools import lru_cache, partial

import ipywidgets as w

from jaxviz.figures.layout import draw_layout
from jaxviz.figures.mesh_map import draw_mesh_map
from jaxviz.figures.table import shortened
from jaxviz.placement.specs import Entries, Entry, axes_of, format_spec
from jaxviz.planning import parsing
from jaxviz.text import count
from jaxviz.widgets import edits
from jaxviz.widgets.controls import Controller, Panel, column, row, show_choices, show_if
from jaxviz.widgets.map_view import MapView
from jaxviz.widgets.plot import Plot

_PICTURES = ("Tiles", "Devices", "Mesh")


class LeafEditor(Panel):
    def __init__(self, controller: Controller, map_view: MapView | None) -> None:
        """With no `map_view` this is the playground for a single array."""
        super().__init__(controller)
        self.map_view = map_view
        self._scopes = lru_cache(1)(edits.scopes)
        self._scope, self._scoped_path = "*", ""
        self.shape = self.text("shape", self._reshape, description="Array")
        self.leaves = self.choice("leaf", self._select, description="Row")
        self.scope = self.choice("scope", self._rescope, description="Rule")
        self.spec = self.text("spec", self._type, description="Spec", placeholder="data, None")
        self.dimensions = row(name="dimensions")
        self.picture = self.choice("picture", lambda _: None, w.ToggleButtons, options=_PICTURES)
        self.plot = Plot()
        show_if(self.shape, not map_view)
        show_if(self.leaves, bool(map_view))
        show_if(self.scope, bool(map_view))
        fields = row(self.shape, self.leaves, self.scope, self.spec)
        self.box = column(
            fields, self.dimensions, self.message, self.picture, self.plot, name="side"
        )

    def refresh(self) -> None:
        session, compact = self.session, bool(self.map_view)
        if self.map_view:
            self._show_row(self.map_view)
        info = session.preview[session.selected].info
        self.show_text(self.shape, " × ".join(map(str, info.shape)))
        self.show_text(self.spec, format_spec(info.spec or ()))
        self.spec.disabled = not (info.shape and info.placeable)
        self._show_dimensions(info.shape if info.placeable else (), info.entries)
        if self.picture.value == "Mesh":
            mesh = session.leaf.info.mesh or session.plan.device_mesh
            self.plot.draw(draw_mesh_map(mesh, session.forecast.hardware, compact=compact))
        else:
            view, most = self.picture.value.lower(), 8 if compact else 32
            self.plot.draw(draw_layout(session.leaf, view=view, most=most, compact=compact))

    def _show_row(self, map_view: MapView) -> None:
        path, current = self.session.selected, map_view.selected_row
        rows = [current, *map_view.rows] if current not in map_view.rows else map_view.rows
        labels = shortened([row.label for row in rows])
        choices = [(label, row.paths[0]) for label, row in zip(labels, rows, strict=True)]
        show_choices(self.leaves, choices, current.paths[0])
        reach, suggested = self._scopes(current.label, self.session.source)
        if path != self._scoped_path:
            self.show_text(self.spec, "")  # Rejected text was meant for the last row.
        if path != self._scoped_path or self._scope not in reach:
            self._scope, self._scoped_path = suggested, path
        choices = [(f"{count(n, 'leaf')}: {tail}", tail) for tail, n in reach.items()]
        show_choices(self.scope, choices, self._scope)

    def _show_dimensions(self, shape: tuple[int, ...], entries: Entries) -> None:
        known = self.dimensions.children
        self.dimensions.children += tuple(
            self.choice("dimension", partial(self._pick, dimension))
            for dimension in range(len(known), len(shape))
        )
        offered = edits.entry_choices(self.session.plan)
        for dimension, dropdown in enumerate(self.dimensions.children):
            show_if(dropdown, dimension < len(shape))
            if dimension < len(shape):
                dropdown.description = f"dim {dimension} ({shape[dimension]})"
                options = map(axes_of, dict.fromkeys([*offered, entries[dimension]]))
                choices = [(", ".join(axes) or "whole", axes) for axes in options]
                show_choices(dropdown, choices, axes_of(entries[dimension]))

    def _apply(self, spec: Entries) -> None:
        session = self.session
        session.edit(
            edits.with_spec(session.plan, self._scope, spec, session.selected, session.source)
        )

    def _type(self, text: str) -> None:
        self._apply(parsing.parse_spec(text))

    def _pick(self, dimension: int, entry: Entry) -> None:
        info = self.session.preview[self.session.selected].info
        self._apply(edits.with_entry(info.entries, len(info.shape), dimension, entry))

    def _select(self, path: str) -> None:
        self.session.selected = path

    def _rescope(self, pattern: str) -> None:
        self._scope = pattern

    def _reshape(self, text: str) -> None:
        self.session.open(parsing.parse_sizes(text, "a shape, such as 8 x 16"), self.session.plan)
