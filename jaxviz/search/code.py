"""A candidate as code to paste: its plan, and what else its figures rest on."""

import textwrap
from collections.abc import Mapping
from typing import Any

from jaxviz.compiler.result import DryRun
from jaxviz.planning.plan import Plan

_TRAINING = """
# The plan was compiled with these options of jv.training_step, and may not fit with others.
TRAINING_OPTIONS = {options!r}
# Activations follow LOGICAL_AXES, so call the step inside
#     with jax.set_mesh(mesh), flax.linen.logical_axis_rules(LOGICAL_AXES):
"""


def to_code(plan: Plan, run: DryRun | None, options: Mapping[str, Any]) -> str:
    if run is None:
        return plan.to_code()
    code = plan.to_code(run.placement)
    if options:
        code += _TRAINING.format(options=dict(options))
    for finding in run.findings:
        if finding.code in ("memory-fraction", "over-memory"):
            words = f"{finding.message} Fix: {finding.fix}"
            lines = textwrap.wrap(words, 98, break_long_words=False, break_on_hyphens=False)
            code += "\n" + "".join(f"# {line}\n" for line in lines)
    return code
