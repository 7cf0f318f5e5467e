"""Repair a spec tree. An answer is right if `jit` would accept it and it meets a budget."""

from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxviz.checks.out_shardings import check_specs
from jaxviz.figures.cards import SpecTable
from jaxviz.placement.reader import inspect
from jaxviz.planning.plan import Plan
from jaxviz.text import count, size
from jaxviz.workshop.exercises import common
from jaxviz.workshop.exercises.exercise import Exercise, Verdict, require

BUDGET = 160 * 2**10
_START = {
    "conv": {"kernel": P("data", None, None, "model"), "bias": P(None, "model")},
    "dense": {"weight": P("data", "model"), "bias": P()},
    "head": {"kernel": P("model", "data"), "bias": P()},
}


def spec_tree() -> Exercise:
    picture = SpecTable(check_specs(_params(), _START, common.MESH))
    return Exercise(_judge, given=_params(), start=_START, picture=picture)


def _params() -> dict[str, Any]:
    array = partial(jax.ShapeDtypeStruct, dtype="float32")
    kernels = {"conv": (3, 3, 64, 128), "dense": (512, 384), "head": (384, 10)}
    return {name: {"kernel": array(x), "bias": array(x[-1:])} for name, x in kernels.items()}


def _judge(specs: Any) -> Verdict:
    require(specs, dict | P, "a dict of specs with the keys of the parameters")
    params = _params()
    report = check_specs(params, specs, common.MESH)
    if not report.ok:
        left, first = count(len(report.findings), "problem"), common.problem(report.findings[0])
        return Verdict(False, f"{left} left. {first}", SpecTable(report))

    def filled(spec: Any) -> Any:
        if spec is not None:
            require(spec, P, "bare specs, such as P('data', None)")
        return spec or P()  # None guarantees no split, so it counts as replicated.

    prefix = jax.tree.map(filled, specs, is_leaf=lambda spec: spec is None)
    each = jax.tree.leaves(jax.tree.broadcast(prefix, params))
    plan = Plan(common.MESH, zip(inspect(params).paths, each, strict=True))
    placement = common.preview_within(BUDGET, plan, params)
    held = common.fullest(placement)
    hint = f"JAX would accept these specs, and each device holds {size(held)} of {size(BUDGET)}."
    return Verdict(True, hint, common.device_map(placement))
