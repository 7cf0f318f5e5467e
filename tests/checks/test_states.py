"""The checks on training states as Flax's and Equinox's users build them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import mesh_of

pytestmark = pytest.mark.slow
WIDTH, WORDS = 64, 8192
AUTO, EXPLICIT = mesh_of(), mesh_of(kind=AxisType.Explicit)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(WORDS, WIDTH)(tokens))
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(4)(x))
        return nn.Dense(WIDTH)(nn.gelu(nn.Dense(WIDTH)(x)))


def linen_state():
    params = jax.jit(Linen().init)(jax.random.key(0), np.zeros((1, 4), "int32"))["params"]
    return TrainState.create(apply_fn=Linen().apply, params=params, tx=optax.adamw(1e-3))


def nnx_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(WORDS, WIDTH, rngs=rngs),
        nnx.Linear(WIDTH, WIDTH, rngs=rngs),
        nnx.BatchNorm(WIDTH, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.relu,
        nnx.Linear(WIDTH, WIDTH, rngs=rngs),
    )
    return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


def equinox_state():
    key = jax.random.key(0)
    model = eqx.nn.Sequential(
        [
            eqx.nn.Embedding(WORDS, WIDTH, key=key),
            eqx.nn.LayerNorm(WIDTH),
            eqx.nn.Dropout(0.1),
            eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, activation=jax.nn.gelu, key=key),
            eqx.nn.Lambda(jnp.tanh),
        ]
    )
    return model, optax.adamw(1e-3).init(eqx.filter(model, eqx.is_array))


@pytest.fixture(scope="module", params=[linen_state, nnx_state, equinox_state])
def state(request):
    return request.param()


def mapped(change, state):
    return jax.tree.map(lambda x: change(x) if eqx.is_array(x) else x, state)


def placed(state, where):
    return mapped(lambda x: jax.device_put(x, where(x)), state)


def fsdp(x, mesh=AUTO):
    return NamedSharding(mesh, P("data") if x.ndim > 1 else P())


def blamed(state, code):
    """The shapes of the leaves that the only kind of serious finding names."""
    serious = [finding for finding in jv.check(state).findings if finding.severity != "note"]
    assert {finding.code for finding in serious} == {code}
    placement = jv.inspect(state)
    return {placement[path].shape for finding in serious for path in finding.paths}


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_healthy_state_has_no_finding(state, mesh):
    healthy = placed(state, lambda x: fsdp(x, mesh))
    assert not jv.check(healthy).findings
    assert not jv.check_replicas(healthy).findings


def test_biases_left_on_another_device(state):
    first, second = jax.devices()[:2]
    split = placed(state, lambda x: second if x.size > WIDTH else first)
    assert max(map(np.prod, blamed(split, "mixed-devices"))) == WIDTH
    assert jv.check(placed(split, lambda x: second)).ok


def test_an_embedding_restored_onto_auto_axes(state):
    mixed = placed(state, lambda x: fsdp(x, AUTO if WORDS in x.shape else EXPLICIT))
    assert blamed(mixed, "axis-types") == {(WORDS, WIDTH)}
    assert jv.check(placed(mixed, lambda x: NamedSharding(EXPLICIT, x.sharding.spec))).ok


def test_an_embedding_left_replicated(state):
    def with_table(spec):
        return placed(state, lambda x: NamedSharding(AUTO, spec) if WORDS in x.shape else fsdp(x))

    assert blamed(with_table(P()), "large-replicated") == {(WORDS, WIDTH)}
    assert "shard it as P('data')" in str(jv.check(with_table(P())))
    assert jv.check(with_table(P("data"))).ok


def test_gradients_that_were_never_averaged(state):
    def step(average):
        def update(x):
            gradient = jax.lax.axis_index("data").astype(x.dtype)
            return x - (jax.lax.pmean(gradient, "data") if average else gradient)

        sharded = jax.jit(
            jax.shard_map(update, mesh=AUTO, out_specs=P(), in_specs=P(), check_vma=False)
        )
        return mapped(lambda x: sharded(x) if x.shape == (WIDTH,) else x, placed(state, fsdp))

    assert [f.code for f in jv.check_replicas(step(False)).findings] == ["replicas-differ"]
    assert not jv.check_replicas(step(True)).findings


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_nnx_eval_shape_under_a_mesh_is_on_that_mesh(mesh):
    def make():
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        return nnx.Linear(8, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))

    x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        model = nnx.eval_shape(make)
        compiled = jax.jit(nnx.Linear.__call__).lower(model, x).compile()
        run = jv.dry_run(lambda model, x: model(x), model, x, compiler="cpu")
    assert run.argument_bytes == compiled.memory_analysis().argument_size_in_bytes
    assert len(jv.inspect((model, x)).devices) == 8
    assert not jv.check((model, x)).findings
