import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.helpers import mesh_of


def codes(report):
    return [(finding.code, *finding.paths) for finding in report.findings]


def normal(shape, *spec, dtype="float32", seed=0, mesh=None):
    values = np.random.default_rng(seed).normal(size=shape).astype(dtype)
    return jax.device_put(values, NamedSharding(mesh or mesh_of(), P(*spec)))


def problems(report):
    """The codes of its errors and warnings."""
    return [finding.code for finding in report.findings if finding.severity != "note"]


def assert_same(got, expected):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)
