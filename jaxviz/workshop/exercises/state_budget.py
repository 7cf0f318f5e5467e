"""Write rules for a real model. An answer is right if it is valid and meets a budget."""

from typing import Any

from jaxviz.models.examples import example
from jaxviz.placement.reader import inspect
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict

BUDGET = 200 * 2**20


def gpt_2() -> Exercise:
    state = inspect(example("gpt-2"))

    def judge(rules: Any) -> Verdict:
        plan = common.plan_on(common.DEVICES, common.MESH, rules)
        placement = common.preview_within(BUDGET, plan, state, only="model")
        hint = f"Each device would hold {size(common.fullest(placement))} of {size(BUDGET)}."
        return Verdict(True, hint, common.device_map(placement, only="model"))

    replicated = common.device_map(Plan(common.MESH).preview(state), only="model")
    return Exercise(judge, given=state, picture=replicated)
