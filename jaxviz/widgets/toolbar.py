"""Examples, presets, undo and Place."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as w

from jaxviz.planning import presets
from jaxviz.text import count
from jaxviz.widgets import edits
from jaxviz.widgets.controls import Controller, Panel, row, show_choices, show_if

_PRESETS = [("choose…", ""), *((name.replace("fsdp", "FSDP"), name) for name in presets.PRESETS)]


class Toolbar(Panel):
    def __init__(
        self,
        controller: Controller,
        examples: Sequence[str],
        load_example: Callable[[str], Any] | None,
    ) -> None:
        super().__init__(controller)
        session = self.session
        self._load_example = load_example
        session.example = session.example or next(iter(examples), "")
        self._applied: tuple[str, object] = ("", None)
        self.examples = self.choice("example", self._open, options=examples, description="Model")
        self.preset = self.choice(
            "preset", self._use_preset, options=_PRESETS, description="Preset"
        )
        self.undo = self.button("undo", "Undo", session.undo, icon="undo")
        self.redo = self.button("redo", "Redo", session.redo, icon="repeat")
        self.place = self.button(
            "place",
            "Place",
            self._place,
            button_style="primary",
            tooltip="Copy the arrays to the devices",
        )
        show_if(self.examples, bool(examples))
        show_if(self.preset, not session.is_playground)
        controls = row(self.examples, self.preset, self.undo, self.redo, self.place)
        self.box = w.VBox([controls, self.message])

    def refresh(self) -> None:
        # A preset that a new mesh has broken shows as unchosen, so that it can be chosen again.
        name, rules = self._applied
        in_force = rules == self.session.plan.rule_list and all(
            leaf.status != "invalid" for leaf in self.session.preview
        )
        show_choices(self.preset, _PRESETS, name if in_force else "")
        self.examples.value = self.session.example or None
        self.undo.disabled = not self.session.can_undo
        self.redo.disabled = not self.session.can_redo

    def _use_preset(self, name: str) -> None:
        if name:
            self.session.edit(edits.with_preset(self.session.plan, name, self.session.source))
            self._applied = (name, self.session.plan.rule_list)

    def _open(self, name: str) -> None:
        """Another model on the same mesh, under the preset last chosen."""
        assert self._load_example is not None
        self.say(f"Building {name}…")
        preset, _ = self._applied
        self.session.open(self._load_example(name), self.session.plan.replace(rules={}))
        self.session.example = name
        self._use_preset(preset)
        self.say("")

    def _place(self) -> None:
        self.say("Placing…")
        self.session.place()
        now = self.session.now
        has_rejected = any(panel.rejected for panel in self.controller.panels)
        placed = count(sum(leaf.status == "placed" for leaf in now), "leaf")
        self.say(
            f"Placed {placed} on {now.roster}. This is what JAX reports; "
            "the explorer's .result holds the tree."
            + " Text outlined in red was not applied."
            * has_rejected,
            "ok",
        )
