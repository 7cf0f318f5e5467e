"""Carrying a built-in step's options from one model, or one batch, to the next.

Every option keeps its value. If that cannot be, as for a length past a GPT-2's positions, the step
gets the nearest value, and the one that was asked for comes back as soon as it can.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxviz import limits
from jaxviz.models.config import USUAL_LENGTH

if TYPE_CHECKING:
    from jaxviz.steps.step import AnyStep


class Choice(NamedTuple):
    """What the user asked for, and what the step got. A length of None is the model's own."""

    asked: Any
    given: Any


Choices = Mapping[str, Choice]


def training_step_of(model: str) -> "AnyStep":
    with limits.needing_internals("A training step"):
        from jaxviz.models.training_step import training_step
    return training_step(model)


def in_force(choices: Choices, step: "AnyStep | None") -> Choices:
    """A value that a search or a file has set since counts as asked for."""
    if step is None or not step.options:
        return choices
    found = {}
    for name, value in step.options.items():
        if name in choices and choices[name].given == value:
            found[name] = choices[name]
        elif name == "length" and value == _positions(step):
            found[name] = Choice(None, value)
        else:
            found[name] = Choice(value, value)
    return found


def applied(
    step: "AnyStep", choices: Choices, changes: Mapping[str, Any]
) -> tuple["AnyStep", Choices, str]:
    """The step with these options, the new choices, and a sentence on each that had to give way.

    `changes` have just been typed, so a bad one is refused.
    """
    earlier = {name: choice.asked for name, choice in choices.items() if name in step.options}
    asked = {**step.options, "length": None, **earlier, **changes}
    options, most = dict(asked), _positions(step)
    if "length" not in changes:
        length = asked["length"] or most or USUAL_LENGTH
        options["length"] = min(length, most or length)
    if "accumulation" not in changes and asked["batch"] % asked["accumulation"]:
        fewer = range(asked["accumulation"], 0, -1)
        options["accumulation"] = next(n for n in fewer if asked["batch"] % n == 0)
    result = step if options == step.options else step.replace(**options)

    remarks = []
    for name, label, limit in (
        ("length", "Length", "the most that this model takes"),
        ("accumulation", "Microbatches", "the nearest number that divides this batch"),
    ):
        if name in choices and name not in changes and choices[name].given != options[name]:
            usual = "the usual one" if asked[name] is None else "as you had it"
            is_limited = options[name] != (asked[name] or USUAL_LENGTH)
            remarks.append(f"{label}: {options[name]:,}, {limit if is_limited else usual}.")
    chosen = {name: Choice(asked[name], value) for name, value in result.options.items()}
    return result, chosen, " ".join(remarks)


def _positions(step: Any) -> int:
    """The longest sequence that the model takes, or 0 if it takes any."""
    return step.config.positions if hasattr(step, "config") else 0
