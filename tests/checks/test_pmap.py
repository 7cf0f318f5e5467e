"""State that is replicated along a leading device axis, as `pmap` programs hold it."""

import functools

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils
from flax import linen as nn
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.figures import theme
from tests.checks.pasting import code_in, pasted
from tests.figures.reading import alerts, fills, labels
from tests.helpers import mesh_of, output_of, put, python

# On JAX 0.9, Flax's replicate calls it.
pytestmark = pytest.mark.filterwarnings("ignore:jax.device_put_(replicated|sharded) is deprecated")
RANDOM = np.random.default_rng(0)
BATCH = {
    "image": RANDOM.random((8, 4, 6), "float32"),
    "label": RANDOM.integers(0, 3, (8, 4), "int32"),
    "weights": RANDOM.random((8, 4), "float32"),
}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.with_logical_partitioning(nn.initializers.normal(), ("embed", "mlp"))
        x = nn.Dense(5, kernel_init=init, use_bias=False)(x)
        return nn.Dense(3)(nn.BatchNorm(use_running_average=False)(x))


class State(TrainState):
    batch_stats: dict
    key: jax.Array


@functools.cache
def initial():
    @jax.jit
    def init(key):
        return State.create(
            apply_fn=Net().apply, tx=optax.adam(0.1), key=key, **Net().init(key, BATCH["image"][0])
        )

    return init(jax.random.PRNGKey(0))


@functools.cache
def trained(average="grads"):
    """Batch statistics, keys and the loss differ between devices, as they may."""

    def step(state, batch):
        def loss_of(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, new = state.apply_fn(variables, batch["image"], mutable="batch_stats")
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
            return (loss * batch["weights"]).mean(), new

        (loss, new), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        grads = eval(average, {"jax": jax, "grads": grads, "axis_name": "batch"})
        key = jax.random.fold_in(state.key, jax.lax.axis_index("batch"))
        return state.apply_gradients(grads=grads, key=key, **new), loss

    return jax.pmap(step, "batch")(jax_utils.replicate(initial()), BATCH)


def healthy():
    return trained("jax.lax.pmean(grads, axis_name)")


def spread(tree):
    return max(np.ptp(np.asarray(leaf), axis=0).max() for leaf in jax.tree.leaves(tree))


def sent(tree, axis="batch"):
    return jax.device_put(tree, NamedSharding(mesh_of({axis: 8}), P(axis)))


@pytest.mark.slow
class TestATrainer:
    def test_healthy_state_has_no_finding_whatever_lies_beside_it(self):
        state, loss = healthy()
        assert spread(state.batch_stats) > 0
        batch = next(jax_utils.prefetch_to_device(iter([BATCH]), 1))
        for tree in (
            jax_utils.replicate(initial()),
            state,
            state.params,
            (state, batch, loss),
            (state.params, tuple(batch.values())),
            {"state": state, "features": batch["image"], "error": loss},
            (state, BATCH, jax.random.split(jax.random.PRNGKey(0), 8)),
        ):
            assert not jv.check(tree).findings
            assert not jv.check_replicas(tree).findings
        assert jv.check_replicas(batch).ok
        assert not jv.inspect(batch).pmap_replicas

    def test_a_forgotten_pmean_and_its_fix(self):
        state, _ = trained()
        [finding] = jv.check_replicas(state).findings
        assert (finding.code, finding.severity) == ("replicas-differ", "error")
        assert {"params/Dense_0/kernel", "opt_state/0/mu/Dense_1/bias"} <= set(finding.paths)
        assert not any(path.startswith(("batch_stats", "key", "step")) for path in finding.paths)
        assert not jv.check_replicas(state.params).ok
        fixed, _ = trained(code_in(finding, "jax.lax.pmean"))
        assert spread(fixed.params) == 0 < spread(state.params)

    def test_the_map_shows_copies_and_a_sharded_batch(self, tmp_path):
        placement = jv.inspect({"state": healthy()[0], "batch": sent(BATCH)})
        figure = jv.device_map(placement)
        colours = dict(zip(labels(figure), map(set, fills(figure)), strict=True))
        assert colours["state/params/Dense_0/kernel"] == colours["state/step"] == {theme.WHOLE}
        assert len(colours["batch/image"]) == len(colours["state/key"]) == 8
        assert not alerts(figure)
        assert "f32[8,6,5]  replicated (pmap)  120 B" in repr(placement)
        placement.save(tmp_path / "state.json")
        assert jv.load(tmp_path / "state.json").pmap_replicas == placement.pmap_replicas


def test_an_optimizer_made_after_replicating():
    optimizer, params = optax.adam(0.1), {"dense": {"kernel": jnp.ones((2, 2))}}
    copies = jax_utils.replicate(params)
    state, step = (copies, optimizer.init(copies)), jax.pmap(lambda state: state)
    with pytest.raises(ValueError, match="rank"):
        step(state)
    [finding] = jv.check(state).findings
    assert (finding.code, finding.paths) == ("optimizer-mismatch", ("1/0/count",))
    state = pasted(finding, "flax.jax_utils", flax=flax, state=(params, optimizer.init(params)))
    assert not jv.check(step(state)).findings


@pytest.mark.parametrize("axis", [None, "i", "anything"])
def test_a_bare_array_is_judged_by_its_values(axis):
    w = np.tile(np.linspace(-1, 1, 6, dtype="float32"), (8, 1))
    step = jax.pmap(lambda w, x: w - 0.1 * x.sum(0), axis)
    assert not jv.check_replicas(step(w, 0 * BATCH["image"])).findings
    assert [f.code for f in jv.check_replicas(step(w, BATCH["image"])).findings] == [
        "replicas-differ"
    ]


def test_one_bad_copy_is_named():
    kernel = np.ones((8, 2, 2), "float32")
    kernel[5, 1, 1] = np.nan
    [finding] = jv.check_replicas(sent({"dense": {"kernel": kernel}})).findings
    assert "The copy on cpu:5 differs" in finding.message


def test_state_that_shows_no_sign_of_being_state_gets_a_note_whose_fix_works():
    tree = sent(RANDOM.normal(size=(8, 6)), "x")
    [note] = jv.check_replicas(tree).findings
    assert note.severity == "note"
    assert not pasted(note, "jv.check_replicas", tree=tree, flax=flax).ok


@given(st.integers(0, 999), st.lists(st.integers(1, 9), max_size=3), st.sampled_from([0, 1, 100]))
def test_a_batch_is_no_replica_even_if_its_examples_are_alike(seed, shape, likeness):
    random = np.random.default_rng(seed)
    batch = random.normal(size=(8, 4, *shape)) + likeness * random.normal(size=shape)
    assert jv.check_replicas(jax.pmap(lambda x: x)(batch.astype("float32"))).ok


@pytest.mark.parametrize("axis", ["data", "expert", "stage", "x"])
def test_weights_that_are_sharded_eight_ways_by_chance_are_no_replicas(axis):
    layer = {"kernel": RANDOM.normal(size=(8, 4, 4)), "bias": RANDOM.normal(size=(8, 4))}
    params = sent({"params": layer}, axis)
    for tree in (params, (params, optax.adam(0.1).init(params))):
        assert not jv.inspect(tree).pmap_replicas
        assert jv.check_replicas(tree).ok


def test_a_mesh_that_has_other_layouts_is_not_pmaps():
    mesh = mesh_of({"batch": 8})
    tree = {"w": put((8, 4, 4), "batch", mesh=mesh), "b": put((4,), mesh=mesh)}
    assert not jv.inspect(tree).pmap_replicas
    assert not jv.check_replicas(tree).findings


@pytest.mark.skipif(jax.__version_info__ >= (0, 10), reason="JAX 0.10 has only the new pmap.")
@pytest.mark.slow
def test_the_older_pmap():
    code = """
import jax, numpy as np, jaxviz as jv
jv.setup(cpu_devices=4)
state = jax.device_put_replicated({"w": np.ones((2, 3), "float32")}, jax.devices())
drifted = jax.pmap(lambda s, x: {"w": s["w"] + x})(state, np.arange(4.0))
print(type(state["w"].sharding).__name__, *jv.inspect(drifted).pmap_replicas)
print(jv.check_replicas(state).ok, jv.check_replicas(drifted).ok)
"""
    assert "PmapSharding w\nTrue False" in output_of(python(code, JAX_PMAP_SHMAP_MERGE="0"))
