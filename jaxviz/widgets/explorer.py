"""The explorer: its panels put together, and the object that scripts hold."""

import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as w

from jaxviz.compiler.result import DryRun
from jaxviz.figures import cards
from jaxviz.hardware.accelerators import Hardware, HardwareLike, as_hardware
from jaxviz.placement.records import Placement
from jaxviz.planning.plan import Plan
from jaxviz.search.sweep import Sweep, progress_bar
from jaxviz.widgets import lifetime
from jaxviz.widgets.controls import Controller, column, row
from jaxviz.widgets.exports import CodePanel, FilePanel
from jaxviz.widgets.findings import Findings
from jaxviz.widgets.forecast import Forecast
from jaxviz.widgets.hardware_panel import HardwarePanel
from jaxviz.widgets.leaf_editor import LeafEditor
from jaxviz.widgets.map_view import MapView
from jaxviz.widgets.mesh_editor import MeshEditor
from jaxviz.widgets.rule_editor import RuleEditor
from jaxviz.widgets.session import Session
from jaxviz.widgets.toolbar import Toolbar

_STYLE = f"<style>{Path(__file__).with_name('explorer.css').read_text(encoding='utf-8')}</style>"


class Explorer:
    """Shows itself at the end of a notebook cell. Made by `jv.explore`."""

    def __init__(
        self,
        tree: Any,
        plan: Plan | None,
        forecast: Forecast,
        examples: Sequence[str] = (),
        load_example: Callable[[str], Any] | None = None,
    ) -> None:
        self._session = Session(tree, plan, forecast)
        self._examples = (examples, load_example)
        self._open()

    def _open(self) -> None:
        self._controller = controller = Controller(self._session)
        self._box = box = _assemble(controller, *self._examples)

        def close() -> None:
            with controller.lock:
                controller.panels.clear()
                lifetime.close_tree(box)

        self._close = close
        # The widgets do not refer to this object, so one that was never shown can be collected.
        self._close_when_dropped = weakref.finalize(self, close)
        self._close_when_dropped.atexit = False

    @property
    def plan(self) -> Plan:
        """The plan being edited. Setting it redraws, and can be undone."""
        return self._session.plan

    @plan.setter
    def plan(self, plan: Plan) -> None:
        with self._controller.acting():
            self._session.edit(plan)

    @property
    def hardware(self) -> Hardware | None:
        """The hardware that memory is drawn against. It can be set, also by a preset's name."""
        return self._session.forecast.hardware

    @hardware.setter
    def hardware(self, hardware: HardwareLike) -> None:
        with self._controller.acting():
            self._session.forecast.hardware = as_hardware(hardware)

    @property
    def placement(self) -> Placement:
        """What is drawn: the plan's preview after an edit, or what JAX reports after Place."""
        return self._session.shown

    @property
    def result(self) -> Any:
        """The tree that Place last made, or None."""
        return self._session.result

    def place(self) -> Any:
        """Do what the Place button does, and return `result`."""
        with self._controller.acting():
            self._session.place()
        return self.result

    def dry_run(self) -> DryRun:
        """Do what the Dry run button does, wait for it, and return the result."""
        with self._controller.acting():
            return self._session.forecast.dry_run(self.plan)

    def sweep(self) -> Sweep:
        """Do what the Compare meshes button does, wait for it, and return the result."""
        with self._controller.acting():
            return self._session.forecast.sweep(self.plan, self._session.source, progress_bar)

    def close(self) -> None:
        """Remove the widgets. `plan`, `placement` and `result` remain."""
        self._close()

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        if self._box.comm is None:  # Its earlier output is gone, so it is built again.
            self._open()
        self._close_when_dropped.detach()
        lifetime.until_cell_reruns(self._close)
        return {**self._box._repr_mimebundle_(**kwargs), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Explorer (interactive in JupyterLab)\n{self.placement}"


def _assemble(
    controller: Controller, examples: Sequence[str], load_example: Callable[[str], Any] | None
) -> w.VBox:
    """Panels refresh in the order made, and the leaf editor reads the map's rows."""
    is_playground = controller.session.is_playground
    with controller.acting():
        top = [Toolbar(controller, examples, load_example).box, MeshEditor(controller).box]
        top += [] if is_playground else [HardwarePanel(controller).box]
        map_view = None if is_playground else MapView(controller)
        middle = [*([map_view.box] if map_view else []), LeafEditor(controller, map_view).box]
        findings = Findings(controller).box
        pages = {} if is_playground else {"Rules": RuleEditor(controller).box}
        pages |= {"Code": CodePanel(controller).box, "Save and load": FilePanel(controller).box}
    tabs = w.Tab(list(pages.values()), titles=list(pages))
    if is_playground:
        tabs.selected_index = 1
    style = w.HTML(cards.STYLE + _STYLE).add_class("jv-style")
    box = column(style, *top, findings, row(*middle, name="body"), tabs, name="explorer")
    return box.add_class("jv-playground") if is_playground else box
