"""Plan a 70B training step. An answer is right if its dry run meets both budgets."""

from functools import cache
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxviz.compiler.result import DryRun
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement.reader import inspect
from jaxviz.placement.specs import axes_of, problems, used_axes
from jaxviz.placement.trees import plain_entries
from jaxviz.planning.plan import Plan
from jaxviz.text import size
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

# Traffic is the same on JAX 0.9 to 0.12, while the CPU compiler's temporaries differ twofold.
# So traffic is the tight budget, and memory the chip's own.
TRAFFIC = 160 * 2**30
_MODEL, _DEVICES, _BATCH = "llama-3-70b", 128, (64, 2048)
# Without link speeds, the pictures show bytes, which is what the budget counts.
_H100 = Hardware("H100", Hardware.preset("h100").memory_bytes)
_DRAWN = "params"


def llama_70b() -> Exercise:
    given = inspect(_arguments())
    replicated = Plan({"all": _DEVICES}).preview(given)
    return Exercise(_judge, given=given, picture=common.device_map(replicated, _DRAWN))


@cache
def _arguments() -> dict[str, Any]:
    from jaxviz.models import training  # It needs flax, which most exercises do not.

    batch = jax.ShapeDtypeStruct(_BATCH, "int32")
    return {"state": training.abstract_state(_MODEL), "batch": batch}


def _judge(mesh: Any, rules: Any, activations: Any) -> Verdict:
    from jaxviz.models import training, transformer

    plan = common.plan_on(_DEVICES, mesh, rules)
    require(activations, P | None, "the activations' spec, such as P('data'), or None")
    shape = (*_BATCH, transformer.CONFIGS[_MODEL].width)
    if activations is not None and (found := problems(shape, plain_entries(activations), mesh)):
        return Verdict(False, f"The activations have shape {shape}. {found[0].message}")
    # What a preview can tell costs no compile.
    state, batch = _arguments().values()
    placement = common.preview_within(_H100.memory_bytes, plan, _arguments(), _DRAWN)

    # The new state must be placed like the old, or the next step would pay for the move.
    specs = [P(*leaf.spec or ()) for leaf in placement if leaf.path != "batch"]
    run = common.dry_run(
        training.make_step(_MODEL, activations),
        state,
        batch,
        plan=plan,
        hardware=_H100,
        out_specs=(jax.tree.unflatten(jax.tree.structure(state), specs), P()),
        donate_argnums=0,
    )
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
    groups = run.grouped(lambda collective: (collective.kind, collective.axes))
    totals = {key: sum(c.total_bytes for c in group) for key, group in groups.items()}
    (kind, axes), nbytes = max(totals.items(), key=lambda pair: pair[1])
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
            "Split them along another axis too, or a larger one, and each device moves less."
        )
    elif kind == "all-reduce":
        advice = (
            "Along that axis every layer adds up partial activations. Give a device fewer "
            "sequences, and split the inputs of no layer weight but o and down along it."
        )
    else:
        advice = (
            "A layer's products should chain along that axis: split the outputs of q, k, v, gate "
            "and up, but the inputs of o and down."
        )
    return f"{largest} {advice}"
