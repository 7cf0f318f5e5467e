"""The row, and its options, with which someone who has no code describes a training run."""

from functools import partial

import ipywidgets as w

from jaxviz.models import examples
from jaxviz.models.options import DTYPES, REMATS, Options
from jaxviz.models.step import training_step
from jaxviz.planning import parsing
from jaxviz.widgets.controls import Controller, Panel, column, mark_if, named, row, show_choices
from jaxviz.widgets.subject import Subject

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
        subject, step = self.session.subject, self.session.subject.training
        names = dict.fromkeys([*examples.NAMES, subject.model])
        show_choices(self.example, [(name, name) for name in names], subject.model)
        self.show_text(self.other, "" if subject.model in examples.NAMES else subject.model)
        for name, field in zip(_SIZES, (self.batch, self.length), strict=True):
            self.show_text(field, str(step.options[name]) if step else "")
            field.disabled = not subject.can_compile
        self.options.disabled = not subject.can_compile
        mark_if(self.options, "pressed", self.controller.popup == "options")
        self.show_text(self.devices, str(self.session.plan.device_mesh.size))

    def _open_example(self, name: str) -> None:
        self._open(name, is_real=name in examples.REAL)

    def _open_other(self, text: str) -> None:
        if name := parsing.parse_name(text):
            self._open(name, is_real=False)

    def _open(self, name: str, is_real: bool) -> None:
        """A small example is a real tree, which can be placed. Any other model is a step."""
        self.controller.say(f"Building {name}…")
        remark = ""
        if is_real:
            subject = Subject.of(examples.example(name), name)
        else:
            step = training_step(name)
            if last := self.session.subject.training:
                batch, length = (last.options[name] for name in _SIZES)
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
        step = self.session.subject.training
        options = step.options if step else vars(Options())
        self.show_text(self.accumulation, str(options["accumulation"]))
        for name, dropdown in self.choices.items():
            dropdown.value = options[name]

    def _use(self, name: str, value: object) -> None:
        self.session.use_options(**{name: value})

    def _accumulate(self, text: str) -> None:
        self._use("accumulation", parsing.parse_count(text))
