"""A candidate as code to paste: its plan, and what else its figures rest on."""

import textwrap

from jaxviz.compiler.result import DryRun
from jaxviz.compiler.workload import OPTIONS
from jaxviz.planning.plan import Plan

_TRAINING = """\
# Compiled for {model!r}, with {batch:,} sequences of {length:,} tokens a step.
# The plan may not fit with other options of jv.training_step than these.
TRAINING_OPTIONS = {chosen!r}
# Activations follow LOGICAL_AXES, so call the step inside
#     with jax.set_mesh(mesh), flax.linen.logical_axis_rules(LOGICAL_AXES):
"""


def to_code(plan: Plan, run: DryRun) -> str:
    """What the user must act on comes first."""
    parts = []
    for finding in run.findings:
        if finding.code in ("memory-fraction", "over-memory"):
            words = f"{finding.message} Fix: {finding.fix}"
            lines = textwrap.wrap(words, 98, break_long_words=False, break_on_hyphens=False)
            parts.append("".join(f"# {line}\n" for line in lines))
    if training := run.training:
        chosen = {name: training.options[name] for name in OPTIONS}
        parts.append(_TRAINING.format(model=training.model, chosen=chosen, **training.options))
    return "\n".join([*parts, plan.to_code(run.placement)])
