"""The toolbar, with the details of the mesh and the row that describes a training run."""

from functools import partial

import ipywidgets as w

from jaxviz.figures import cards
from jaxviz.hardware import links
from jaxviz.hardware.accelerators import ATTACHED, PRESETS, Hardware
from jaxviz.models import families
from jaxviz.models.config import DTYPES, REMATS, Options
from jaxviz.models.training_step import training_step
from jaxviz.planning import parsing, presets
from jaxviz.planning.parsing import AXIS_TYPES
from jaxviz.text import count, shape_text
from jaxviz.widgets import edits
from jaxviz.widgets.controls import (
    Controller,
    Panel,
    column,
    mark_if,
    named,
    row,
    show_choices,
    show_if,
)
from jaxviz.widgets.session import Subject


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
        shapes = [(shape_text(shape), shape) for shape in edits.mesh_shapes(plan)]
        show_choices(self.shapes, shapes, edits.shape_on_show(plan))
        self.hosts.value = cards.html_text(links.describe_hosts(mesh, hardware)) if hardware else ""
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
            session.edit(edits.rename_axis(session.plan, axis(), name, placement))

        def resize(text: str) -> None:
            sizes = {**session.plan.mesh, axis(): parsing.parse_count(text)}
            session.edit(session.plan.replace(mesh=sizes))

        def retype(kind: str) -> None:
            session.edit(session.plan.replace(axis_types={**session.plan.axis_types, axis(): kind}))

        def remove() -> None:
            session.edit(edits.remove_axis(session.plan, axis(), session.subject.placement))

        return row(
            self.text("axis-name", "Name", rename),
            self.text("axis-size", "Size", resize),
            self.choice("axis-type", "Type", retype, options=AXIS_TYPES),
            named(self.button("remove-axis", "Remove this axis", remove, icon="times"), "once"),
            name="axis",
        )

    def _reshape(self, shape: tuple[int, ...]) -> None:
        self.session.edit(edits.with_shape(self.session.plan, shape))

    def _add(self) -> None:
        self.session.edit(edits.add_axis(self.session.plan))


_SIZES = ("batch", "length")
_CHOICES = {
    "remat": ("Remat", REMATS),
    "param_dtype": ("Weights", tuple(DTYPES)),
    "moment_dtype": ("AdamW's moments", tuple(DTYPES)),
}


class ModelBar(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.example = self.choice("example", "Model", self._open_example)
        self.other = self.text(
            "other", "Another model", self._open_other, placeholder="or a hub id, config.json"
        )
        self.batch = self.text("batch", "Batch", partial(self._resize, "batch"), placeholder="256")
        self.length = self.text(
            "length", "Length", partial(self._resize, "length"), placeholder="4096"
        )
        self.devices = self.text("count", "Devices", self.session.type_device_count)
        self.options = self.button("options", "Options ▾", lambda: controller.toggle("options"))
        self.batch.tooltip = "Sequences in one step, on all devices together"
        fields = (self.example, self.other, self.batch, self.length, self.devices, self.options)
        self.box = row(*fields, name="toolbar")

    @property
    def is_visible(self) -> bool:
        return bool(self.session.subject.model)

    def refresh(self) -> None:
        subject = self.session.subject
        names = dict.fromkeys([*families.EXAMPLES, subject.model])
        show_choices(self.example, [(name, name) for name in names], subject.model)
        self.show_text(self.other, "" if subject.model in families.EXAMPLES else subject.model)
        for name, field in zip(_SIZES, (self.batch, self.length), strict=True):
            self.show_text(field, str(subject.options.get(name, "")))
            field.disabled = not subject.can_compile
        self.options.disabled = not subject.can_compile
        mark_if(self.options, "pressed", self.controller.popup == "options")
        self.show_text(self.devices, str(self.session.plan.device_mesh.size))

    def _open_example(self, name: str) -> None:
        self._open(name, is_real=name in families.REAL_EXAMPLES)

    def _open_other(self, text: str) -> None:
        if name := parsing.parse_name(text):
            self._open(name, is_real=False)

    def _open(self, name: str, is_real: bool) -> None:
        """A small example is a real tree, which can be placed. Any other model is a step."""
        self.controller.say(f"Building {name}…")
        remark = ""
        if is_real:
            subject = Subject.of(families.example(name), name)
        else:
            step = training_step(name)
            if last := self.session.subject.options:
                batch, length = (last[name] for name in _SIZES)
                if 0 < step.config.positions < length:
                    length = step.config.positions
                    remark = f"Length is now {length:,}, the most that this model takes."
                step = step.replace(batch=batch, length=length)
            subject = Subject.of_step(step, None)
        self.session.open(subject)
        self.controller.say(remark)

    def _resize(self, option: str, text: str) -> None:
        """Microbatches that suited the last batch may not divide the next."""
        self.session.use_options(**{option: parsing.parse_count(text)}, accumulation=1)


class OptionsPanel(Panel):
    """It drops down from the model's row."""

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.accumulation = self.text("accumulation", "Microbatches", self._accumulate)
        self.choices = {
            name: self.choice(name, label, partial(self._use, name), options=options)
            for name, (label, options) in _CHOICES.items()
        }
        hint = named(w.HTML("Find the best plan chooses microbatches and remat anew."), "hint")
        self.box = named(column(self.accumulation, *self.choices.values(), hint), "popup")

    @property
    def is_visible(self) -> bool:
        return self.controller.popup == "options" and self.session.subject.can_compile

    def refresh(self) -> None:
        options = self.session.subject.options or vars(Options())
        self.show_text(self.accumulation, str(options["accumulation"]))
        for name, dropdown in self.choices.items():
            dropdown.value = options[name]

    def _use(self, name: str, value: object) -> None:
        self.session.use_options(**{name: value})

    def _accumulate(self, text: str) -> None:
        self._use("accumulation", parsing.parse_count(text))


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
        shown = edits.axes_on_show(plan)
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
        plan, followed = edits.with_typed_mesh(session.plan, text, session.subject.placement)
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
