"""`check_function`: its arguments, tolerances and report."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.checks.function.helpers import codes, normal
from tests.helpers import mesh_of, put, struct

MESH = mesh_of()


def doubling(mesh=MESH):
    return jax.shard_map(
        lambda x: jax.lax.psum(x, "model"), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )


@pytest.mark.slow
@settings(max_examples=6)
@given(st.sampled_from([np.float32, np.float16, jnp.bfloat16]), st.integers(0, 99))
def test_rounding_and_cancellation_are_not_faults(dtype, seed):
    def fn(x, w):
        return {"y": x @ w, "sum": x.sum(), "zero": (x - x.mean()).mean()}

    x = normal((64, 128), "data", "model", dtype=dtype, seed=seed)
    w = normal((128, 8), "data", "model", dtype=dtype, seed=seed + 1)
    report = jv.check_function(fn, x, w)
    assert not report.findings
    assert report.figure() is None


def test_nans_keys_integers_and_plain_arguments():
    def fn(x, key, scale, mode):
        assert mode == "fast"
        return jnp.log(x - 3) * scale, jax.random.split(key), x.argmax(), x > 2, None

    assert not jv.check_function(fn, put((8,), "data"), jax.random.key(0), 2, "fast").findings


@pytest.mark.slow
def test_a_training_step_with_nnx_state_is_ok_and_leaves_it_alone():
    @nnx.jit
    def step(model, x):
        model.layers[0].bias[...] -= model(x).mean(0)

    model = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    x = normal((16, 8), "data")
    assert not jv.check_function(step, model, x).findings

    def closing_over(x):
        step(model, x)
        return model(x)

    [note] = jv.check_function(closing_over, x).findings
    assert "outside its arguments was not compared" in note.message
    assert not model.layers[0].bias[...].any()


@pytest.mark.slow
def test_a_ref_is_compared_and_left_alone():
    def add(total, x, factor=1):
        total[...] += factor * x.sum()

    total, x = jax.new_ref(0 * put(())), put((8,), "data")
    assert not jv.check_function(add, total, x).findings
    report = jv.check_function(partial(add, factor=3), total, x, reference=add)
    assert codes(report) == [("result-differs", "args/0")]
    assert "in place" in report.figure().layout.title.text
    assert total[...] == 0
    outside = jax.new_ref(jnp.zeros(()))
    assert jv.check_function(lambda x: add(outside, x) or x + outside[...], jnp.ones(2)).ok
    assert outside[...] == 0


@pytest.mark.parametrize(
    ("tolerances", "ok"),
    [
        ({}, False),
        ({"rtol": 1e-2}, True),
        ({"rtol": 1e-4}, False),
        ({"atol": 1e-2}, True),
        ({"atol": 1e-4}, False),
        ({"rtol": 0, "atol": 1e-2}, True),
        ({"rtol": 1e-4, "atol": 0}, False),
    ],
)
def test_given_tolerances_hold(tolerances, ok):
    x = put((8,), "data")
    report = jv.check_function(lambda x: x * 1.001, x, reference=lambda x: x, **tolerances)
    assert report.ok == ok


def test_tolerances_of_zero_excuse_no_rounding():
    x = normal((4096,), "data")
    check = partial(jv.check_function, lambda x: x * 0.1 + x * 0.9, x, reference=lambda x: x)
    assert check().ok
    assert not check(rtol=0, atol=0).ok
    with pytest.raises(ValueError, match="rtol must be 0 or more"):
        jv.check_function(jnp.sum, x, rtol=-1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_an_unused_argument_loosens_nothing(dtype):
    args = normal((8,), "data"), normal((8,), dtype=jnp.dtype(dtype))
    report = jv.check_function(lambda x, _: x * 1.00002, *args, reference=lambda x, _: x)
    assert not report.ok
    for text in report.figure().data[0].text[0]:
        assert len(set(text.replace("<br>", " ").split(" ≠ "))) == 2


def with_custom_vjp(fn):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, x), lambda x, _: (jnp.broadcast_to(fn(x), x.shape),))
    return lambda x: jax.grad(lambda x: same(x).sum())(x)[0]


def with_custom_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda primals, _: (fn(*primals), jnp.zeros(64)))
    return custom


INSIDE = {
    "scan": lambda fn: lambda x: lax.scan(lambda _, x: (None, fn(x)), None, x[None])[1],
    "while": lambda fn: (
        lambda x: lax.while_loop(lambda c: c[0], lambda c: (False, fn(x)), (True, x[0]))[1]
    ),
    "cond": lambda fn: lambda x: lax.cond(x[0, 0] < 99, fn, lambda x: x[0], x),
    "remat": jax.checkpoint,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "named vmap": lambda fn: jax.vmap(
        lambda row: lax.psum(row - lax.pmean(row, "i"), "i") + fn(row[None]), axis_name="i"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INSIDE)
def test_noise_is_measured_inside(name):
    def zeros(x):
        """Nothing but rounding, so only noise that is measured here can excuse a difference."""
        return (x - x.mean(0)).sum(0)

    x = normal((40, 64), "data")
    fn, wrong = (jax.jit(INSIDE[name](f)) for f in (zeros, lambda x: zeros(x) + 0.01))
    assert not jv.check_function(fn, x, rtol=0, atol=0).ok
    assert jv.check_function(fn, x).ok
    assert not jv.check_function(wrong, x, reference=fn).ok


def test_a_function_that_needs_values_is_checked_roughly_and_says_so():
    [note] = jv.check_function(lambda x: float(x.sum()), normal((64,), "data")).findings
    assert "could not be traced" in note.message


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_bare_specs_and_jit_shardings_need_no_reference(kind):
    mesh = mesh_of(kind=kind)
    move = jax.lax.with_sharding_constraint if kind is AxisType.Auto else jax.reshard
    fn = jax.jit(lambda x: move(x * 2, P("model")), out_shardings=NamedSharding(mesh, P()))
    assert not jv.check_function(fn, put((8,), "data", mesh=mesh)).findings


@pytest.mark.parametrize(
    "make", [lambda: put((8,), "data"), lambda: put((8,)), lambda: jnp.arange(8.0)]
)
def test_arguments_survive_donation(make):
    x, donate = make(), jax.jit(lambda x: x + 1, donate_argnums=0)
    assert jv.check_function(lambda x: donate(x) + float(x.size), x).ok
    assert jv.check_function(donate, x, reference=lambda x: np.asarray(donate(x))).ok
    np.testing.assert_array_equal(x, np.arange(8))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_a_constant_factor_is_traced_to_its_axis(dtype):
    report = jv.check_function(doubling(), put((8,), "data", dtype=dtype), reference=lambda x: x)
    assert codes(report) == [("result-differs", "result")]
    assert "2 times the right value, and 2 is the size of mesh axis 'model'" in str(report)
    assert report.figure().data[0].text[0][:2] == ["0", "2 ≠ 1"]


@pytest.mark.slow
def test_tiny_values_and_values_beside_huge_ones_are_judged_too():
    tiny = jv.check_function(
        lambda x: doubling()(x) * 1e-12, put((8,), "data"), reference=lambda x: x * 1e-12
    )
    beside = jv.check_function(
        lambda x: jnp.floor(x).at[0].set(1e9).at[5].add(0.5),
        put((8,), "data"),
        reference=lambda x: jnp.floor(x).at[0].set(1e9),
    )
    assert not tiny.ok
    assert "1 of 8 values" in str(beside)


def through_the_host(x):
    return np.asarray(doubling()(jax.device_put(np.asarray(x), NamedSharding(MESH, P("data")))))


@pytest.mark.slow
def test_a_sharded_run_is_never_compared_with_itself():
    for reference in (None, through_the_host):
        with pytest.raises(ValueError, match="reference="):
            jv.check_function(through_the_host, put((8,), "data"), reference=reference)
    for fn in (doubling(), jax.jit(doubling())):
        assert not jv.check_function(fn, put((8,), "data")).ok
        assert not jv.check_function(fn, put((8,), "data"), reference=fn).ok


def test_the_lost_update_is_reported_exactly_when_this_jax_loses_it():
    mesh = mesh_of({"x": 2})
    x, column = put((2, 2), None, "x", mesh=mesh), np.full((2, 1), 99, "float32")
    update = lambda x, column: jax.lax.dynamic_update_slice(x, column, (0, 2))  # noqa: E731
    sharded = jax.jit(update, out_shardings=x.sharding)(x, column)
    report = jv.check_function(update, x, column, out_specs=P(None, "x"))
    assert report.ok == (sharded.tolist() == [[0, 99], [2, 99]])


def test_a_missing_psum_gives_wrong_values_and_replicas():
    total = jax.shard_map(jnp.sum, mesh=MESH, in_specs=P("data"), out_specs=P(), check_vma=False)
    report = jv.check_function(total, put((8,), "data"), reference=jnp.sum)
    assert codes(report) == [("result-differs", "result"), ("replicas-differ", "result")]


def test_a_large_result_is_drawn_in_blocks():
    x = put((64, 4, 1000), "data")
    report = jv.check_function(lambda x: x.at[63, 3, 999].set(0), x, reference=lambda x: x)
    texts = np.array(report.figure().data[0].text)
    assert texts.shape == (16, 16)
    assert np.argwhere(texts != "").tolist() == [[15, 15]]


def test_other_shapes_and_unfit_arguments():
    assert "shape (4,) as placed" in str(
        jv.check_function(lambda x: x[:4], put((8,)), reference=lambda x: x)
    )
    assert codes(jv.check_function(jnp.sin, jnp.ones(2))) == [("partly-checked",)]
    with pytest.raises(ValueError, match="abstract"):
        jv.check_function(jnp.sin, struct(2))
    with pytest.raises(ValueError, match="needs a mesh"):
        jv.check_function(jnp.sin, jnp.ones(2), out_specs=P("data"))
