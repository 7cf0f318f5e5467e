"""Functions that name their meshes, and what a shard_map means on one device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.checks.function.helpers import codes, normal
from tests.helpers import mesh_of, put

pytestmark = pytest.mark.slow
MESH = mesh_of()
W, X = normal((8, 8), seed=1), normal((16, 8), "data")


def mapped(body, in_specs=P("data"), out_specs=P(), **options):  # noqa: B008
    options = {"mesh": MESH} | options
    return jax.jit(jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, **options))


def loss(w, x):
    return (jnp.tanh(x @ w) ** 2).mean()


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_constraints_and_constants_may_name_the_mesh(wrap):
    @wrap
    def fn(x):
        y = lax.with_sharding_constraint(x @ W, NamedSharding(MESH, P("data", "model")))
        return jax.device_put(y, NamedSharding(MESH, P("model"))).sum(0)

    assert not jv.check_function(fn, X).findings


def test_arguments_may_lie_on_several_meshes():
    w = normal((8, 8), "ep", mesh=mesh_of({"ep": 8}))
    assert not jv.check_function(jax.jit(jax.grad(loss)), w, X).findings
    wrong = jax.jit(lambda w, x: 2 * loss(w, x))
    assert not jv.check_function(wrong, w, X, reference=loss).ok


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize("called_before", [False, True])
def test_a_shard_map_defined_once_is_checked_and_stays_usable(wrap, called_before):
    @wrap
    @jax.shard_map(in_specs=P("data"), out_specs=P())
    def too_large(x):
        return lax.psum(x.mean(), "data")

    def real_call():
        # The check's own precision, so that jit would find the check's trace if it could.
        with jax.set_mesh(MESH), jax.default_matmul_precision("highest"):
            return too_large(put((8,), "data"))

    if called_before:
        real_call()
    assert "4 times the right value" in str(jv.check_function(too_large, put((8,), "data")))
    assert real_call() == 14


def through_cond(fn):
    return lambda w, x: lax.cond(x[0, 0] < 99, fn, lambda w, x: w.sum(), w, x)


def through_scan(fn):
    return lambda w, x: lax.scan(lambda c, s: (c + fn(s * w, x), None), 0.0, jnp.ones(2))[0]


@pytest.mark.parametrize("around", [jax.jit, jax.checkpoint, through_cond, through_scan])
@pytest.mark.parametrize("collective", [lax.pmean, lax.psum])
def test_a_gradient_taken_outside_a_shard_map(around, collective):
    fn = mapped(lambda w, x: collective(loss(w, x), "data"), (P(), P("data")))
    report = jv.check_function(jax.jit(jax.grad(around(fn))), W, X)
    assert bool(report.findings) == (collective is lax.psum)
    assert report.ok or "4 times the right value, and 4 is the size of mesh axis 'data'" in str(
        report
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_gradient_that_jax_has_summed_already(kind):
    def gradient(w, x):
        return jax.grad(lambda w: lax.pmean(loss(w, x), "data"))(w)

    def summed_twice(w, x):
        return lax.pmean(jax.grad(loss)(w, x), "data")

    mesh = mesh_of(kind=kind)
    args = normal((8, 8), mesh=mesh), normal((16, 8), "data", mesh=mesh)
    right, wrong = (mapped(fn, (P(), P("data")), mesh=mesh) for fn in (gradient, summed_twice))
    assert not jv.check_function(right, *args).findings
    assert "check_vma" in jv.check_function(wrong, *args).findings[0].message


@pytest.mark.xfail(
    jax.__version_info__ < (0, 10), reason="It asks for reference= there.", raises=ValueError
)
@pytest.mark.parametrize("model", [AxisType.Auto, AxisType.Explicit])
def test_explicit_axes_keep_their_types_around_a_shard_map(model):
    mesh = Mesh(MESH.devices, MESH.axis_names, axis_types=(AxisType.Explicit, model))
    squares = jax.shard_map(lambda y: y**2, in_specs=P("data"), out_specs=P("data"))
    fn = jax.jit(jax.grad(lambda w, x: (squares(x @ w) + x @ w).mean()))
    args = normal((8, 8), mesh=mesh), normal((16, 8), "data", mesh=mesh)
    assert not jv.check_function(fn, *args).findings


def test_shard_maps_may_lie_on_several_meshes():
    experts = mesh_of({"ep": 8})
    gram = mapped(lambda x: lax.psum(x.T @ x, "data"))
    mix = mapped(lambda w, h: lax.psum((w @ h).sum(0), "ep"), (P("ep"), P()), mesh=experts)
    args = normal((8, 8), "ep", mesh=experts, dtype=jnp.bfloat16), X.astype(jnp.bfloat16)
    fn = jax.jit(lambda w, x: mix(w, gram(x)))
    assert jv.check_function(fn, *args).ok
    # Only the function's own noise explains how far it is from float32.
    exact = lambda w, x: (w.astype("f4") @ x.astype("f4").T @ x.astype("f4")).sum(0)  # noqa: E731
    assert jv.check_function(fn, *args, reference=exact).ok


@pytest.mark.parametrize("batch", [jnp.float32, jnp.bfloat16])
def test_a_small_learning_rate_hides_no_wrong_gradient(batch):
    summed = mapped(lambda w, x: lax.psum(loss(w, x), "data"), (P(), P("data")))
    step = jax.jit(lambda w, x: w - 1e-4 * jax.grad(summed)(w, x))
    assert "4 times as far" in str(jv.check_function(step, W / 8, X.astype(batch)))


def ring_sum(x):
    size, total = lax.axis_size("data"), x.sum(0)
    passed = total
    for _ in range(size - 1):
        passed = lax.ppermute(passed, "data", [(i, (i + 1) % size) for i in range(size)])
        total += passed
    return lax.pmean(total, "data")


def lookup(table):
    rows = jnp.arange(16) - lax.axis_index("data") * len(table)
    return lax.psum(jax.nn.one_hot(rows, len(table)) @ table, "data")


HEALTHY = {
    "ring": lambda: mapped(ring_sum),
    "lookup": lambda: mapped(lookup),
    "gather and scatter": lambda: mapped(
        lambda x: lax.psum_scatter(
            lax.all_gather(x, "data", tiled=True) @ (x.T @ x), "data", tiled=True
        ),
        out_specs=P("data"),
    ),
    "all to all": lambda: mapped(
        lambda x: lax.all_to_all(x, "data", 1, 0, tiled=True).cumsum(0), out_specs=P(None, "data")
    ),
    "maximum": lambda: mapped(lambda x: lax.pmax(x.max(), ("data", "model")), P("data", "model")),
    "some axes manual": lambda: mapped(lambda x: lax.psum(x.T @ x, "data"), axis_names={"data"}),
    "psum in bfloat16": lambda: mapped(lambda x: lax.psum((x.T @ x).astype("bfloat16"), "data")),
    "mean outside": lambda: (
        lambda x: mapped(lambda x: x.mean()[None], out_specs=P("data"))(x).mean()
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_collectives(name):
    assert not jv.check_function(HEALTHY[name](), X).findings


def test_a_mean_of_means_over_unequal_counts():
    fn = mapped(lambda x: lax.pmean(jnp.mean(x, where=x > 0), "data"))
    assert "unequal counts" in jv.check_function(fn, X).findings[0].fix


def test_dropout_in_a_shard_map_hides_no_missing_pmean():
    def dropped(x, key, axes):
        keep = jax.random.bernoulli(jax.random.fold_in(key, lax.axis_index("data")), 0.9, x.shape)
        return lax.pmean((x * keep).mean(0), axes)

    def check(axes):
        fn = mapped(partial(dropped, axes=axes), (P("data"), P()), check_vma=False)
        return jv.check_function(fn, X, jax.random.key(0))

    [note] = check("data").findings
    assert "held fixed" in note.message
    assert check("model").mismatches


def test_a_result_for_each_shard_is_left_out_and_named():
    fn = mapped(lambda x: (x.mean()[None], 2 * x), out_specs=P("data"))
    assert codes(jv.check_function(fn, X)) == [("partly-checked", "result/0")]


NO_MEANING = {
    "a result of its own": lambda x: x.mean()[None],
    "takes all of a shard": lambda x: x[:4].repeat(len(x) // 4, 0),
    "multiplies axis_index": lambda x: x + lax.axis_index("data") * 4,
    "with whole arrays": lambda x: lax.ppermute(x, "data", [(0, 1), (1, 2), (2, 3), (3, 0)]),
}


@pytest.mark.parametrize("cause", NO_MEANING)
def test_a_shard_map_with_no_meaning_on_one_device_asks_for_a_reference(cause):
    fn = mapped(NO_MEANING[cause], out_specs=P("data"))
    with pytest.raises(ValueError, match=f"(?s){cause}.*reference="):
        jv.check_function(fn, X)


def test_replicas_that_differ_are_reported_even_then():
    fn = mapped(NO_MEANING["with whole arrays"], check_vma=False)
    assert codes(jv.check_function(fn, X)) == [("replicas-differ", "result"), ("partly-checked",)]


def test_a_pipeline_is_checked_against_its_reference():
    shift = mapped(NO_MEANING["with whole arrays"], out_specs=P("data"))
    assert not jv.check_function(shift, X, reference=lambda x: jnp.roll(x, 4, 0)).findings
    assert not jv.check_function(shift, X, reference=lambda x: jnp.roll(x, -4, 0)).ok


@pytest.mark.parametrize("axes", ["data", ()])
def test_an_nnx_step_that_only_returns_its_loss(axes):
    @nnx.jit
    @nnx.shard_map(mesh=MESH, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    def step(model, x):
        value, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        model.kernel[...] -= 1e-4 * lax.pmean(grads["kernel"][...], axes)
        return lax.pmean(value, "data")

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    kernel = np.asarray(model.kernel[...])
    report = jv.check_function(step, model, X)
    assert [m.path for m in report.mismatches] == ([] if axes else ["args/0/kernel"])
    np.testing.assert_array_equal(model.kernel[...], kernel)
