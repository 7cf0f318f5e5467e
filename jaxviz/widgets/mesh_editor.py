"""The mesh: typed whole, chosen by shape, or edited an axis at a time."""

import ipywidgets as w

from jaxviz.planning import parsing
from jaxviz.planning.parts import AXIS_TYPES
from jaxviz.widgets import edits
from jaxviz.widgets.controls import Controller, Panel, row, show_choices, show_if


class MeshEditor(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.typed = self.text("mesh", self._type, description="Mesh", placeholder="4x2")
        self.devices = self.text("devices", self._count, description="Devices")
        self.shapes = self.choice("shapes", self._reshape, description="Shape")
        self.add = self.button("add-axis", "Axis", self._add, icon="plus", tooltip="Add an axis")
        self._mesh = self.session.plan.device_mesh
        self.axes: list[w.HBox] = []
        self.axis_row = row(self.add)
        self.box = w.VBox([row(self.typed, self.devices, self.shapes), self.axis_row, self.message])

    def refresh(self) -> None:
        plan = self.session.plan
        mesh = plan.device_mesh
        if mesh != self._mesh:  # All these fields describe one mesh, so a new one outdates them.
            for field in list(self.rejected):
                self.forgive(field)
                self._texts.pop(field, None)
        self._mesh = mesh
        self.show_text(self.typed, parsing.format_mesh(plan.mesh.items()))
        self.show_text(self.devices, str(mesh.size))
        shapes = [(" × ".join(map(str, shape)), shape) for shape in edits.mesh_shapes(plan)]
        show_choices(self.shapes, shapes, mesh.axis_sizes)
        self.axes += map(self._axis_controls, range(len(self.axes), len(plan.mesh)))
        self.axis_row.children = (*self.axes, self.add)
        for index, controls in enumerate(self.axes):
            name, size, kind, _ = controls.children
            exists = index < len(plan.mesh)
            show_if(controls, exists)
            self.show_text(name, mesh.axis_names[index] if exists else "")
            self.show_text(size, str(mesh.axis_sizes[index]) if exists else "")
            kind.value = mesh.axis_types[index] if exists else AXIS_TYPES[0]

    def _axis_controls(self, index: int) -> w.HBox:
        session = self.session

        def axis() -> str:
            return list(session.plan.mesh)[index]

        def rename(text: str) -> None:
            session.edit(
                edits.rename_axis(session.plan, axis(), parsing.parse_name(text), session.source)
            )

        def resize(text: str) -> None:
            session.edit(
                session.plan.replace(mesh={**session.plan.mesh, axis(): parsing.parse_count(text)})
            )

        def retype(kind: str) -> None:
            session.edit(session.plan.replace(axis_types={**session.plan.axis_types, axis(): kind}))

        def remove() -> None:
            session.edit(edits.remove_axis(session.plan, axis()))

        return row(
            self.text("axis-name", rename, placeholder="name"),
            self.text("axis-size", resize, placeholder="size"),
            self.choice("axis-type", retype, options=AXIS_TYPES),
            self.button("remove-axis", "", remove, icon="times", tooltip="Remove this axis"),
            name="axis",
        )

    def _type(self, text: str) -> None:
        plan = self.session.plan
        self.session.edit(plan.replace(mesh=parsing.parse_mesh(text, list(plan.mesh))))

    def _count(self, text: str) -> None:
        self.session.edit(edits.with_device_count(self.session.plan, parsing.parse_count(text)))

    def _reshape(self, shape: tuple[int, ...]) -> None:
        self.session.edit(self.session.plan.reshaped(shape))

    def _add(self) -> None:
        self.session.edit(edits.add_axis(self.session.plan))
