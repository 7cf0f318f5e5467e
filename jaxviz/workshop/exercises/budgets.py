"""Plan real models. An answer is right if it is valid and meets its budgets."""

from collections import Counter
from functools import cache
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxviz.compiler.result import DryRun
from jaxviz.hardware.accelerators import Hardware
from jaxviz.models.config import CONFIGS
from jaxviz.models.examples import example
from jaxviz.placement.reader import inspect
from jaxviz.placement.specs import axes_of, problems, used_axes
from jaxviz.placement.trees import plain_entries
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

STATE = 200 * 2**20
# Traffic is the same on JAX 0.9 to 0.12, while the CPU compiler's temporaries differ twofold.
# So the traffic budget is tight, and the memory budget is simply the whole chip.
TRAFFIC = 160 * 2**30
_MODEL, _DEVICES, _BATCH = "llama-3-70b", 128, (64, 2048)
# Without link speeds, the pictures show bytes, which is what the budget counts.
_H100 = Hardware("H100", Hardware.preset("h100").memory_bytes)


def gpt_2() -> Exercise:
    state = inspect(example("gpt-2"))

    def judge(rules: Any) -> Verdict:
        plan = common.plan_on(common.DEVICES, common.MESH, rules)
        placement = common.preview_within(STATE, plan, state, only="model")
        hint = f"Each device would hold {size(common.fullest(placement))} of {size(STATE)}."
        return Verdict(True, hint, common.device_map(placement, only="model"))

    replicated = common.device_map(Plan(common.MESH).preview(state), only="model")
    return Exercise(judge, given=state, picture=replicated)


def llama_70b() -> Exercise:
    given = inspect(_arguments())
    replicated = Plan({"all": _DEVICES}).preview(given)
    return Exercise(_judge, given=given, picture=common.device_map(replicated, "params"))


@cache
def _arguments() -> dict[str, Any]:
    from jaxviz.models import training  # It needs flax, which most exercises do not.

    batch = jax.ShapeDtypeStruct(_BATCH, "int32")
    return {"state": training.abstract_state(_MODEL), "batch": batch}


def _judge(mesh: Any, rules: Any, activations: Any) -> Verdict:
    from jaxviz.models import training

    plan = common.plan_on(_DEVICES, mesh, rules)
    require(activations, P | None, "the activations' spec, such as P('data'), or None")
    shape = (*_BATCH, CONFIGS[_MODEL].width)
    if activations is not None and (found := problems(shape, plain_entries(activations), mesh)):
        return Verdict(False, f"The activations have shape {shape}. {found[0].message}")
    # A preview catches many wrong answers without the wait for a compile.
    state, batch = _arguments().values()
    placement = common.preview_within(_H100.memory_bytes, plan, _arguments(), only="params")

    # The new state must be placed like the old, or the next step would pay for the move.
    specs = [P(*leaf.spec or ()) for leaf in placement if leaf.path != "batch"]
    out_specs = (jax.tree.unflatten(jax.tree.structure(state), specs), P())
    step = training.make_step(_MODEL, activations)
    run = common.dry_run(
        step, state, batch, plan=plan, hardware=_H100, out_specs=out_specs, donate_argnums=0
    )
    assert run.traffic_bytes is not None  # `common.dry_run` refuses such an answer.
    facts = (
        f"Estimated by the CPU compiler, for one device and step: {size(run.total_bytes)} of "
        f"memory (budget {size(_H100.memory_bytes)}) and {size(run.traffic_bytes)} of traffic "
        f"(budget {size(TRAFFIC)})."
    )
    if not run.fits:
        hint = (
            f"Temporaries take {size(run.temp_bytes)}, beside {size(run.argument_bytes)} of state. "
            "Split the activations' sequences over more devices, and every weight over all."
        )
        return Verdict(False, f"{hint}\n{facts}", run.figure("memory"))
    if run.traffic_bytes > TRAFFIC:
        return Verdict(False, f"{_traffic_hint(run, activations)}\n{facts}", run.figure("traffic"))
    return Verdict(True, facts, run.figure("traffic"))


def _traffic_hint(run: DryRun, activations: P | None) -> str:
    totals: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for collective in run.collectives:
        totals[collective.kind, collective.axes] += collective.total_bytes
    [((kind, axes), nbytes)] = totals.most_common(1)
    largest = f"The most traffic is {size(nbytes)} of {kind} over {', '.join(map(repr, axes))}."
    entries = plain_entries(activations or P())
    sequences = axes_of(entries[0]) if entries else ()
    if not sequences:
        advice = "No axis splits the activations' sequences, so the compiler moves them about."
    elif used_axes(entries[1:]):
        advice = "Splitting activations by length or width makes each layer put them together."
    elif set(axes) & set(sequences):
        advice = (
            "That axis splits the sequences, so weights and gradients cross it in every layer. "
            "Each device moves less if the weights are also split along a second, or larger, axis."
        )
    elif kind == "all-reduce":
        advice = (
            "Along that axis every layer adds up partial activations. Give a device fewer "
            "sequences. Along that axis, split the inputs of o and down, and of no other weight."
        )
    else:
        advice = (
            "A layer's products should chain along that axis: split the outputs of q, k, v, gate "
            "and up, but the inputs of o and down."
        )
    return f"{largest} {advice}"
