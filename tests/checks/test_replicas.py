import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxviz as jv
from tests.helpers import mesh_of, put

MESH = mesh_of()


def codes(report):
    return [(finding.code, *finding.paths) for finding in report.findings]


@given(st.integers(0, 7), st.sampled_from([(), ("data",), ("model",), ("data", "model")]))
def test_a_bad_replica_is_named(victim, spec):
    good = put((4, 2), *spec)
    shards = [shard.data + (shard.device.id == victim) for shard in good.addressable_shards]
    bad = jax.make_array_from_single_device_arrays(good.shape, good.sharding, shards)
    report = jv.check_replicas({"good": good, "bad": bad})
    assert codes(report) == ([] if len(spec) == 2 else [("replicas-differ", "bad")])
    assert len(spec) == 2 or f"cpu:{victim}" in report.findings[0].message
    assert spec or str(report).count("cpu:") == 1


def test_nans_and_keys_replicate_faithfully():
    tree = jv.Plan("8").place({"nan": np.array([np.nan]), "key": jax.random.key(0), "f": len})
    with jax.set_mesh(MESH):
        assert not jv.check_replicas(tree).findings
