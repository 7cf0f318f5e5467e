"""Exported code really runs, on a mesh whose devices are not in row-major order."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import output_of, python

ROOT = Path(__file__).parents[2]

TRAIN = """
import json, jax, numpy as np, jaxviz as jv
from jax.sharding import Mesh, PartitionSpec as P
from tests.steps.test_exported_step import descend

jv.setup()
number = 2 ** int(np.log2(jax.device_count()))
rules = {"up": P("data", "model"), "down": P("model"), "x": P("data")}
mesh = {"data": max(number // 2, 1), "model": min(number, 2)}
plan = jv.Plan(mesh, rules, logical_axes={"batch": "data", "mlp": "model"})
random = np.random.default_rng(0).standard_normal
params = {"up": random((64, 128), "float32") / 8, "down": random((128, 64), "float32")}
x = random((64, 64), "float32")
exec(plan.to_code(jv.Step(descend, params, x, donate_argnums=0)), exported := {})

# As on a torus, or with the ranks of a launcher that deals them out to the hosts in turn.
usual = exported["mesh"]
order = np.roll(usual.devices.T.ravel(), 1).reshape(usual.devices.shape)
exported["mesh"] = Mesh(order, usual.axis_names, usual.axis_types)

with jax.default_matmul_precision("highest"):
    expected, _ = jax.jit(descend)(params, x)
    arguments = {"params": params, "x": x}
    placed = jax.device_put(arguments, exported["shardings"](arguments))
    with exported["use_plan"]():
        found, _ = exported["jit_step"](descend, params, x)(placed["params"], placed["x"])
for name in params:
    np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)
    assert placed["params"][name].is_deleted()
    assert found[name].sharding.spec == rules[name]
    assert (found[name].sharding.mesh.devices == order).all()
print(json.dumps({"platform": order.flat[0].platform, "ids": [d.id for d in order.flat]}))
"""


def trained(platforms):
    path = os.pathsep.join([str(ROOT), *sys.path])
    output = output_of(python(TRAIN, JAX_PLATFORMS=platforms, PYTHONPATH=path))
    [line] = [line for line in output.splitlines() if line.startswith('{"platform"')]
    return json.loads(line)


@pytest.mark.gpu
def test_it_trains_on_the_attached_gpus():
    assert trained("")["platform"] == "gpu"


@pytest.mark.slow
def test_it_trains_on_simulated_devices():
    assert trained("cpu")["ids"] == [7, 0, 2, 4, 6, 1, 3, 5]
