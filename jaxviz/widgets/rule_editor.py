"""The rule list: edit, add, remove and reorder."""

from collections import Counter

import ipywidgets as w

from jaxviz.placement import globs
from jaxviz.placement.specs import format_spec
from jaxviz.planning import parsing
from jaxviz.text import count
from jaxviz.widgets import edits
from jaxviz.widgets.controls import Controller, Panel, row, show_choices, show_if

_PAGE = 12


class RuleEditor(Panel):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self.first = 0
        self.rows: list[w.HBox] = []
        self.list = w.VBox()
        self.pages = self.choice("rule-page", self._turn, description="Rules")
        self.new_pattern = w.Text(placeholder="pattern, such as attn/*/kernel").add_class(
            "jv-new-pattern"
        )
        self.new_spec = w.Text(placeholder="spec, such as data, None").add_class("jv-new-spec")
        add = self.button("add-rule", "Add rule", self._add, icon="plus")
        hint = w.HTML("The first match wins; new rules go on top.").add_class("jv-hint")
        adding = row(self.new_pattern, self.new_spec, add, hint)
        self.box = w.VBox([adding, self.list, self.pages, self.message])

    def refresh(self) -> None:
        rules = self.session.plan.rule_list
        starts = range(0, max(len(rules), 1), _PAGE)
        self.first = min(self.first, starts[-1])
        pages = [(f"{n + 1}–{min(n + _PAGE, len(rules))} of {len(rules)}", n) for n in starts]
        show_choices(self.pages, pages, self.first)
        show_if(self.pages, len(pages) > 1)
        page = rules[self.first : self.first + _PAGE]
        self.rows += map(self._rule_controls, range(len(self.rows), len(page)))
        self.list.children = tuple(self.rows)
        patterns = tuple(pattern for pattern, _ in rules)
        wins = Counter(globs.first_matches(patterns, self.session.source.paths))
        for slot, controls in enumerate(self.rows):
            pattern, spec, up, down, _, reach = controls.children
            exists, index = slot < len(page), self.first + slot
            show_if(controls, exists)
            self.show_text(pattern, page[slot][0] if exists else "")
            self.show_text(spec, format_spec(page[slot][1]) if exists else "")
            up.disabled, down.disabled = index == 0, index >= len(rules) - 1
            reach.value = count(wins[index], "leaf")

    def _rule_controls(self, slot: int) -> w.HBox:
        session = self.session

        def change(pattern: str | None = None, spec: str | None = None) -> None:
            old_pattern, old_spec = session.plan.rule_list[self.first + slot]
            rule = (
                old_pattern if pattern is None else parsing.parse_name(pattern),
                old_spec if spec is None else parsing.parse_spec(spec),
            )
            session.edit(edits.replace_rule(session.plan, self.first + slot, rule))

        def move(step: int) -> None:
            session.edit(edits.move_rule(session.plan, self.first + slot, step))

        def remove() -> None:
            session.edit(edits.replace_rule(session.plan, self.first + slot, None))

        return row(
            self.text("rule-pattern", lambda text: change(pattern=text)),
            self.text("rule-spec", lambda text: change(spec=text)),
            self.button("rule-up", "", lambda: move(-1), icon="arrow-up", tooltip="Move up"),
            self.button("rule-down", "", lambda: move(1), icon="arrow-down", tooltip="Move down"),
            self.button("rule-remove", "", remove, icon="times", tooltip="Remove this rule"),
            w.HTML().add_class("jv-hint"),
            name="rule",
        )

    def _turn(self, first: int) -> None:
        self.first = first

    def _add(self) -> None:
        plan = self.session.plan
        rule = (parsing.parse_name(self.new_pattern.value), self.new_spec.value)
        self.session.edit(plan.replace(rules=[rule, *plan.rule_list]))
        self.first, self.new_pattern.value, self.new_spec.value = 0, "", ""
