"""The toolbar: array, mesh, preset, hardware, undo and Place."""

from jaxviz.hardware.accelerators import ATTACHED, PRESETS, Hardware
from jaxviz.planning import parsing, presets
from jaxviz.text import count, shape_text
from jaxviz.widgets import mesh_edits
from jaxviz.widgets.controls import Controller, Panel, mark_if, row, show_choices, show_if
from jaxviz.widgets.subject import Subject

_PRESETS = [("Preset…", ""), *((name.replace("fsdp", "FSDP"), name) for name in presets.PRESETS)]
_HARDWARE = [("Hardware…", ""), *((x.name, key) for key, x in PRESETS.items())]
_OWN = "own"


class Toolbar(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        subject = self.session.subject
        self._attached: Hardware | None = None
        self.shape = self.text("shape", "Array", self._reshape)
        self.mesh = self.text("mesh", "Mesh", self._type_mesh, placeholder="4x2")
        self.axes = self.button("axes", "Axes ▾", lambda: controller.toggle("axes"))
        self.preset = self.choice("preset", "Preset", self._use_preset)
        self.hardware = self.choice("hardware", "Hardware", self._choose_hardware)
        self.undo = self.button("undo", "Undo", self._undo, icon="undo")
        self.redo = self.button("redo", "Redo", self.session.redo, icon="repeat")
        place = self.button("place", "Place", self._place, button_style="primary")
        place.tooltip = "Copy the arrays to the devices"
        show_if(self.shape, subject.is_one_array)
        show_if(self.preset, not subject.is_one_array)
        show_if(self.hardware, not subject.is_one_array)
        fields = (self.shape, self.mesh, self.axes, self.preset, self.hardware)
        self.box = row(*fields, self.undo, self.redo, place, name="toolbar")

    def refresh(self) -> None:
        session, plan = self.session, self.session.plan
        self.show_text(self.shape, shape_text(session.subject.placement.leaves[0].shape))
        shown = mesh_edits.axes_on_show(plan)
        self.show_text(self.mesh, parsing.format_mesh((axis, plan.mesh[axis]) for axis in shown))
        hidden = len(plan.mesh) - len(shown)
        self.axes.description = f"+{hidden} axes ▾" if hidden else "Axes ▾"
        mark_if(self.axes, "pressed", self.controller.popup == "axes")
        # A preset that a new mesh has broken shows as unchosen, so that it can be chosen again.
        is_valid = all(info.status != "invalid" for info in session.preview.placement.alike)
        in_force = is_valid and session.state.preset_rules == plan.rule_list
        show_choices(self.preset, _PRESETS, session.state.preset if in_force else "")
        known, hardware = self._known_hardware(), session.state.hardware
        choices = [*_HARDWARE, ("This machine", ATTACHED)]
        if own := known.get(_OWN):
            name = f"{own.name} {shape_text(own.slice_shape or ())}".strip()
            # An altered preset has the preset's name. Two labels must not be alike.
            choices.append((f"Your {name}" if name in dict(choices) else name, _OWN))
        show_choices(self.hardware, choices, next(k for k, x in known.items() if x == hardware))
        self.undo.disabled = not (session.past or self.controller.rejection)
        self.redo.disabled = not session.future

    def _known_hardware(self) -> dict[str, Hardware | None]:
        """The user's own latest hardware stays on offer after another is chosen."""
        known = {"": None, **PRESETS, ATTACHED: self._attached}
        for state in (self.session.state, *reversed(self.session.past)):
            if state.hardware not in known.values():
                return known | {_OWN: state.hardware}
        return known

    def _choose_hardware(self, key: str) -> None:
        if key == ATTACHED:
            self._attached = Hardware.preset(ATTACHED)
        self.session.commit(hardware=self._known_hardware()[key])

    def _reshape(self, text: str) -> None:
        self.session.open(Subject.of(parsing.parse_sizes(text, "a shape, such as 8 x 16")))

    def _type_mesh(self, text: str) -> None:
        session = self.session
        plan, followed = mesh_edits.with_typed_mesh(session.plan, text, session.subject.placement)
        session.edit(plan)
        self.controller.say(followed)

    def _use_preset(self, name: str) -> None:
        if name:
            self.session.use_preset(name)
            self.controller.say(" ".join(self.session.plan.changes), "warning")

    def _undo(self) -> None:
        if self.controller.rejection:
            self.controller.rejection = None
        else:
            self.session.undo()

    def _place(self) -> None:
        if rejection := self.controller.rejection:
            raise ValueError(f"Nothing was placed. Correct or undo this first: {rejection.reason}")
        errors = sum(finding.severity == "error" for finding in self.session.plan_report.findings)
        if errors:
            raise ValueError(
                f"Nothing was placed: the plan has {count(errors, 'error')}. "
                "Press Repair to take the nearest plan that works."
            )
        self.controller.say("Placing…")
        self.session.place()
        now = self.session.now.placement
        placed = count(sum(leaf.status == "placed" for leaf in now), "leaf")
        done = f"Placed {placed} on {now.roster}. The explorer's .result holds the tree."
        self.controller.say(done, "ok")
