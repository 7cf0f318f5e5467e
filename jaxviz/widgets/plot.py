"""A plotly figure that redraws in place.

`go.FigureWidget` ships 5 MB with every instance, validates each update in Python and keeps
its first width. This sends one JSON string to `Plotly.react` instead.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from plotly.offline import get_plotlyjs

from jaxviz.figures.theme import CONFIG, Drawing, with_page_ink


class Plot(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("plot.js").read_text(encoding="utf-8")
    drawing = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_click: Callable[[Any], None] | None = None) -> None:
        super().__init__()
        self._on_click = on_click
        self.on_msg(self._receive)
        self.add_class("jv-plot")

    def draw(self, drawing: Drawing, rows: Sequence[object] | None = None) -> None:
        """`rows` gives the value that a click on each row reports."""
        config = {**CONFIG, "displayModeBar": False}
        self.drawing = json.dumps({**with_page_ink(drawing), "config": config, "rows": rows})

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if "wants" in message:
            self.send({}, [get_plotlyjs().encode()])
        elif self._on_click:
            self._on_click(message["clicked"])
