"""Results are frozen plain data."""

import pickle

import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import output_of, put, python, struct

PLAN = jv.Plan("data=4", {"x": "data"})
RESULTS = {
    "plan": lambda: PLAN.repair({"x": struct(3)}),
    "placement": lambda: jv.inspect({"x": put((8,), "data")}),
    "hardware": lambda: jv.Hardware.preset("tpu-v5e"),
    "report": lambda: PLAN.check({"x": struct(3)}),
    "specs": lambda: jv.check_specs({"x": struct(3)}, P("data"), {"data": 4}),
    "function": lambda: jv.check_function(jnp.sum, put((8,), "data"), reference=jnp.max),
    "transfers": lambda: jv.check_transfers(jv.setup().devices(2), progress=False),
    "launch": lambda: jv.check_launch("#!/bin/bash\n#SBATCH --gpus-per-node=4\nsrun python a.py"),
    "dry run": lambda: jv.dry_run(lambda x: x.sum(), struct(8), plan=PLAN, compiler="cpu"),
    "sweep": lambda: jv.sweep(struct(8), PLAN, step=lambda x: x.sum(), compiler="cpu"),
    "search": lambda: jv.search(jv.Step(lambda x: x.sum(), struct(8)), devices=2, compiler="cpu"),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_pickles_and_cannot_be_changed(name):
    result = RESULTS[name]()
    text = str(result)
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy) == text
    if name != "function":  # Its arrays compare by identity.
        assert copy == result
        assert hash(copy) == hash(result)
    with pytest.raises(AttributeError):
        result.findings = ()


@pytest.mark.slow
def test_a_pickle_is_equal_and_hashes_alike_in_another_process(tmp_path):
    (tmp_path / "saved").write_bytes(pickle.dumps(PLAN.preview({"x": struct(8)})))
    code = """
import pickle, sys, jax, jaxviz as jv
saved = pickle.load(open(sys.argv[1], "rb"))
made = jv.Plan("data=4", {"x": "data"}).preview({"x": jax.ShapeDtypeStruct((8,), "float32")})
print(len({saved["x"], made["x"]}))
"""
    assert output_of(python(code, tmp_path / "saved", PYTHONHASHSEED="1")).strip() == "1"
