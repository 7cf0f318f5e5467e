"""The row with which someone who has no code describes a training run."""

from functools import partial

from jaxviz.models import examples
from jaxviz.models.options import REMATS
from jaxviz.models.step import TrainingStep, training_step
from jaxviz.planning import parsing
from jaxviz.widgets import mesh_edits
from jaxviz.widgets.controls import Controller, Panel, row, show_choices
from jaxviz.widgets.subject import Subject

_SIZES = ("batch", "length")


class ModelBar(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.example = self.choice("example", "Model", self._open_example)
        self.other = self.text(
            "other", "Another model", self._open_other, placeholder="or a hub id or config.json"
        )
        self.batch = self.text("batch", "Batch", partial(self._resize, "batch"), placeholder="256")
        self.length = self.text(
            "length", "Length", partial(self._resize, "length"), placeholder="4096"
        )
        self.remat = self.choice("remat", "Remat", self._remat)
        self.devices = self.text("count", "Devices", self._count)
        self.batch.tooltip = "Sequences in one step, on all devices together"
        fields = (self.example, self.other, self.batch, self.length, self.remat, self.devices)
        self.box = row(*fields, name="toolbar")

    @property
    def is_visible(self) -> bool:
        return bool(self.session.subject.model)

    @property
    def _step(self) -> TrainingStep | None:
        step = self.session.subject.step
        return step if isinstance(step, TrainingStep) else None

    def refresh(self) -> None:
        subject, step = self.session.subject, self._step
        names = dict.fromkeys([*examples.NAMES, subject.model])
        show_choices(self.example, [(name, name) for name in names], subject.model)
        self.show_text(self.other, "" if subject.model in examples.NAMES else subject.model)
        for name, field in zip(_SIZES, (self.batch, self.length), strict=True):
            self.show_text(field, str(step.options[name]) if step else "")
            field.disabled = not subject.can_compile
        remats = [(name, name) for name in REMATS]
        show_choices(self.remat, remats, step.options["remat"] if step else REMATS[-1])
        self.remat.disabled = not subject.can_compile
        self.show_text(self.devices, str(self.session.plan.device_mesh.size))

    def _open_example(self, name: str) -> None:
        self._open(name, is_real=name in examples.REAL)

    def _open_other(self, text: str) -> None:
        if name := parsing.parse_name(text):
            self._open(name, is_real=False)

    def _open(self, name: str, is_real: bool) -> None:
        """A small example is a real tree, which can be placed. Any other model is a step."""
        self.controller.say(f"Building {name}…")
        if is_real:
            subject = Subject.of(examples.example(name), name)
        else:
            step = training_step(name)
            if last := self._step:
                batch, length = (last.options[name] for name in _SIZES)
                step = step.replace(
                    batch=batch, length=min(length, step.config.positions or length)
                )
            subject = Subject.of_step(step, None)
        self.session.open(subject)
        self.controller.say("")

    def _resize(self, option: str, text: str) -> None:
        """Microbatches that suited the last batch may not divide the next."""
        self.session.use_options(**{option: parsing.parse_count(text)}, accumulation=1)

    def _remat(self, remat: str) -> None:
        self.session.use_options(remat=remat)

    def _count(self, text: str) -> None:
        devices = parsing.parse_count(text)
        self.session.edit(mesh_edits.with_device_count(self.session.plan, devices))
