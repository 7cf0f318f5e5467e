"""Dry runs without a plan, of a pmap and of a step that is on no mesh."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import mesh_of, put, struct
from tests.steps.helpers import seen


def train(w, x, rate=0.1):
    grads = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    return w - rate * jax.lax.pmean(grads, "i")


def gathered(w, x):
    return jax.lax.all_gather(w @ x.T, "i")


W, X = struct(8, 16, 32), struct(8, 4, 16)
PMAPS = {
    "donated": (jax.pmap(train, "i", donate_argnums=0), (W, X)),
    "broadcast": (jax.pmap(train, "i", in_axes=(None, 0), out_axes=None), (struct(16, 32), X)),
    "static": (jax.pmap(train, "i", static_broadcasted_argnums=2), (W, X, 0.5)),
    "second axis, 4 devices": (
        jax.pmap(gathered, "i", in_axes=(1, 0), out_axes=1),
        (struct(32, 4, 16), struct(4, 2, 16)),
    ),
    "unnamed": (jax.pmap(lambda w, x: x @ w), (W, X)),
}


@pytest.mark.parametrize("name", PMAPS)
def test_a_pmap_has_the_memory_and_collectives_that_jax_compiles(name):
    step, arguments = PMAPS[name]
    run = jv.dry_run(step, *arguments)
    real = [np.ones(x.shape, x.dtype) if hasattr(x, "shape") else x for x in arguments]
    compiled = step.lower(*real).compile()
    memory = compiled.memory_analysis()
    assert run.argument_bytes == memory.argument_size_in_bytes
    assert run.output_bytes == memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert run.temp_bytes == memory.temp_size_in_bytes
    sent = re.findall(r"= f32\[([\d,]+)\]\S* (all-[a-z]+)\(", compiled.as_text())
    expected = [(kind, ("i",), 4 * np.prod(list(map(int, s.split(",")))), 1) for s, kind in sent]
    assert seen(run) == expected
    assert all(c.source.startswith("test_unplanned.py:") for c in run.collectives)
    assert bool(expected) == (name != "unnamed")
    assert run.ok


def test_a_pmap_gets_devices_that_are_not_there_and_its_real_calls_do_not(dry_run):
    step = PMAPS["donated"][0]
    arguments = struct(64, 16, 32), struct(64, 4, 16)
    run = dry_run(step, *arguments)
    assert (run.mesh.sizes, run.output_bytes) == ({"i": 64}, 0)
    assert seen(run) == [("all-reduce", ("i",), 16 * 32 * 4, 1)]
    with pytest.raises(ValueError, match=r"\b(8|64)\b"):
        step(*(np.ones(x.shape, x.dtype) for x in arguments))


def test_a_pmap_takes_its_own_results_through_a_wrapper_whatever_mesh_is_set():
    step = PMAPS["donated"][0]
    x = np.ones(X.shape, "float32")
    w = step(np.ones(W.shape, "float32"), x)
    direct = jv.dry_run(step, W, X)
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"))):
        wrapped = jv.dry_run(lambda w, x: step(w, x), w, x)
    assert (wrapped.total_bytes, seen(wrapped)) == (direct.total_bytes, seen(direct))


def test_a_pmap_refuses_a_plan_for_other_devices():
    with pytest.raises(ValueError, match=r"device for each row .* here 8.*without a plan"):
        jv.dry_run(PMAPS["donated"][0], W, X, plan=jv.Plan("i=4"))


@pytest.mark.parametrize(
    "make", [struct, jnp.ones, lambda *shape: jax.device_put(np.ones(shape, "f"), jax.devices()[3])]
)
def test_a_step_with_no_mesh_runs_on_one_device(make):
    def step(x):
        assert jax.sharding.get_abstract_mesh().empty
        return jnp.tanh(x) * 2

    x = make(64)
    run = jv.dry_run(step, x, hardware="h100", compiler="cpu")
    assert (run.mesh.size, run.total_bytes, run.collectives) == (1, 512, ())
    assert run.fits
    assert run.ok


def test_a_step_that_needs_a_mesh_is_told_how_to_get_one():
    with pytest.raises(ValueError, match=r"traced for one device.*plan="):
        jv.dry_run(lambda x: jax.lax.with_sharding_constraint(x, P("data")), struct(8))
    with pytest.raises(ValueError, match=r"x has a spec but no mesh.*plan="):
        jv.dry_run(lambda x: x, struct(8, sharding=P("data")))


ROWS = NamedSharding(mesh_of(), P("data"))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jax.lax.with_sharding_constraint(x * 2, ROWS),
        jax.shard_map(jnp.sin, mesh=ROWS.mesh, in_specs=P("data"), out_specs=P("data")),
        jax.jit(jnp.sin, out_shardings=ROWS),
        functools.partial(jax.jit(jnp.sin, out_shardings=ROWS)),
    ],
)
def test_a_step_whose_code_alone_names_a_mesh_runs_on_that(step):
    run = jv.dry_run(step, struct(64))
    assert (run.mesh.sizes, run.output_bytes) == ({"data": 4, "model": 2}, 64)
    assert step(put((64,))).sharding.shard_shape((64,)) == (16,)
