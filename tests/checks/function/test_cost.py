"""Compiling is most of what a check costs, so see what it hands to the compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxviz.checks.function import calls


@pytest.mark.parametrize(
    ("fn", "is_optimised"),
    [
        (jnp.sin, False),
        (lambda x: jnp.sin(jnp.tile(x, 10**6)), True),
        (lambda x: lax.fori_loop(0, 10**6, lambda _, x: jnp.sin(x), x), True),
        (lambda x: lax.while_loop(jnp.any, jnp.sin, x), True),
    ],
)
def test_a_replay_is_optimised_only_if_it_may_run_for_long(fn, is_optimised):
    trace = calls.Trace(jax.make_jaxpr(fn)(np.ones(4, "float32")), [], {})
    assert (calls._compiler_options(trace, jax.devices("cpu")[0]) is None) == is_optimised
