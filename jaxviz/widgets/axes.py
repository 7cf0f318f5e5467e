"""The details of the mesh, which drop down from the toolbar: device count, shapes, each axis."""

import ipywidgets as w

from jaxviz.figures import cards
from jaxviz.hardware import hosts
from jaxviz.planning import parsing
from jaxviz.planning.parts import AXIS_TYPES
from jaxviz.text import shape_text
from jaxviz.widgets import mesh_edits
from jaxviz.widgets.controls import Controller, Panel, column, named, row, show_choices, show_if


class AxesPanel(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.devices = self.text("devices", "Devices", self.session.type_device_count)
        self.shapes = self.choice("shapes", "Shape", self._reshape)
        add = self.button("add-axis", "Add axis", self._add)
        self.axes, self.hosts = column(), named(w.HTML(), "hint")
        self.box = column(row(self.devices, self.shapes, add), self.hosts, self.axes, name="popup")

    @property
    def is_visible(self) -> bool:
        return self.controller.popup == "axes"

    def refresh(self) -> None:
        plan, hardware = self.session.plan, self.session.state.hardware
        mesh = plan.device_mesh
        self.show_text(self.devices, str(mesh.size))
        shapes = [(shape_text(shape), shape) for shape in mesh_edits.mesh_shapes(plan)]
        show_choices(self.shapes, shapes, mesh_edits.shape_on_show(plan))
        self.hosts.value = cards.text(hosts.describe(mesh, hardware)) if hardware else ""
        missing = range(len(self.axes.children), len(plan.mesh))
        self.axes.children += tuple(map(self._axis_controls, missing))
        for index, controls in enumerate(self.axes.children):
            show_if(controls, index < len(plan.mesh))
            if index < len(plan.mesh):
                name, size, kind, _ = controls.children
                self.show_text(name, mesh.axis_names[index])
                self.show_text(size, str(mesh.axis_sizes[index]))
                kind.value = mesh.axis_types[index]

    def _axis_controls(self, index: int) -> w.HBox:
        session = self.session

        def axis() -> str:
            return list(session.plan.mesh)[index]

        def rename(text: str) -> None:
            name, placement = parsing.parse_name(text), session.subject.placement
            session.edit(mesh_edits.rename_axis(session.plan, axis(), name, placement))

        def resize(text: str) -> None:
            sizes = {**session.plan.mesh, axis(): parsing.parse_count(text)}
            session.edit(session.plan.replace(mesh=sizes))

        def retype(kind: str) -> None:
            session.edit(session.plan.replace(axis_types={**session.plan.axis_types, axis(): kind}))

        def remove() -> None:
            session.edit(mesh_edits.remove_axis(session.plan, axis(), session.subject.placement))

        return row(
            self.text("axis-name", "Name", rename),
            self.text("axis-size", "Size", resize),
            self.choice("axis-type", "Type", retype, options=AXIS_TYPES),
            named(self.button("remove-axis", "Remove this axis", remove, icon="times"), "once"),
            name="axis",
        )

    def _reshape(self, shape: tuple[int, ...]) -> None:
        self.session.edit(mesh_edits.with_shape(self.session.plan, shape))

    def _add(self) -> None:
        self.session.edit(mesh_edits.add_axis(self.session.plan))
