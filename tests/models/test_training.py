"""The step really trains, and no plan or option changes what it computes."""

from functools import cache

import jax
import numpy as np
import pytest
from flax import linen

import jaxviz as jv

pytestmark = pytest.mark.slow


def train(step, plan=None, steps=3):
    state = step.init(jax.random.key(0))
    batch = np.random.default_rng(0).integers(0, 64, step.arguments["batch"].shape, "int32")
    fn, losses = jax.jit(step.fn), []
    placed = plan.place({"state": state, "batch": batch})
    with jax.set_mesh(placed["batch"].sharding.mesh), linen.logical_axis_rules(plan.logical_axes):
        for _ in range(steps):
            placed["state"], loss = fn(placed["state"], placed["batch"])
            losses.append(float(loss))
    return losses


@cache
def tiny(model):
    return jv.training_step(model, batch=8, length=32, compute_dtype="float32")


def test_a_sharded_step_has_one_devices_losses():
    step = tiny("transformer")
    alone = train(step, jv.Plan("data=1"))
    axes = {"batch": "data", "heads": "model", "mlp": "model", "vocab": "model"}
    plan = jv.Plan.preset("fsdp + tensor parallel", step, 8).replace(logical_axes=axes)
    assert alone[-1] < alone[0] - 0.3
    np.testing.assert_allclose(train(step, plan), alone, rtol=1e-5)
