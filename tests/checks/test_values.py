"""The checks that read values: functions, replicas and transfers."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.checks import transfers
from jaxviz.hardware.machine import Machine
from tests.helpers import mesh_of, put, struct

MESH = mesh_of()
DEVICES = jax.devices()


def codes(report):
    return [(finding.code, *finding.paths) for finding in report.findings]


def noise(shape, dtype, seed=0, spec=("data", "model")):
    values = np.random.default_rng(seed).normal(size=shape).astype(dtype)
    return jax.device_put(values, NamedSharding(MESH, P(*spec)))


def doubling(mesh=MESH):
    return jax.shard_map(
        lambda x: jax.lax.psum(x, "model"), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )


@settings(max_examples=12)
@given(st.sampled_from([np.float32, np.float16, jnp.bfloat16]), st.integers(0, 99))
def test_rounding_and_cancellation_are_not_faults(dtype, seed):
    def fn(x, w):
        return {"y": x @ w, "sum": x.sum(), "zero": (x - x.mean()).mean()}

    report = jv.check_function(fn, noise((64, 128), dtype, seed), noise((128, 8), dtype, seed + 1))
    assert not report.findings
    assert report.figure() is None


def test_nans_keys_integers_and_plain_arguments():
    def fn(x, key, scale, mode):
        assert mode == "fast"
        return jnp.log(x - 3) * scale, jax.random.split(key), x.argmax(), x > 2, None

    assert not jv.check_function(fn, put((8,), "data"), jax.random.key(0), 2, "fast").findings


def test_a_training_step_with_nnx_state_is_ok_and_leaves_it_alone():
    state = jv.example("mlp")
    state = jv.Plan.preset("fsdp", state, 8).place(state)

    def step(model, x):
        return nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)

    x = put((8, 784), "data", mesh=mesh_of({"data": 8})) / 6000
    assert not jv.check_function(step, state["model"], x).findings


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


def pinned(x):
    return jax.device_put(x, NamedSharding(MESH, P("data"))).sum()


@pytest.mark.parametrize("fn", [doubling(), jax.jit(doubling()), through_the_host, pinned])
def test_a_sharded_run_is_never_compared_with_itself(fn):
    for reference in (None, fn):
        with pytest.raises(ValueError, match="reference="):
            jv.check_function(fn, put((8,), "data"), reference=reference)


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


def test_the_real_probe_covers_every_ordered_pair():
    report = jv.check_transfers(DEVICES[:3])
    assert report.ok
    assert len({(t.source, t.destination) for t in report.transfers}) == 6
    assert "share the host's memory" in report.figure().layout.title.text


@pytest.mark.parametrize(
    ("fault", "spoil", "sizes"),
    [
        ("zeros", np.zeros_like, "every size"),
        ("garbage", np.invert, "every size"),
        ("partial", lambda x: x ^ (np.arange(x.size) == 500_000).astype(x.dtype), "at 4 MiB"),
    ],
)
def test_an_injected_fault_is_classified_with_its_direction(fault, spoil, sizes):
    def copy(array, device):
        hit = array.devices() == {DEVICES[0]} and device == DEVICES[2]
        return jax.device_put(spoil(np.asarray(array)) if hit else array, device)

    report = jv.check_transfers(DEVICES[:3], copy)
    [finding] = report.findings
    assert finding.code == "transfer-corrupt"
    assert "IOMMU" in finding.fix
    for part in (
        "cpu:0 → cpu:2",
        fault,
        sizes,
        "opposite direction is intact",
        "copy function",
    ):
        assert part in finding.message
    assert report.figure().data[0].text[0][2] == fault
    assert "injected" in report.figure().layout.title.text


def test_a_copy_that_replays_old_data_is_caught():
    first = {}
    replay = lambda array, device: jax.device_put(first.setdefault(array.size, array), device)  # noqa: E731
    assert [t.fault for t in jv.check_transfers(DEVICES[:2], replay).transfers] == [None, "garbage"]


def test_mock_gpus_of_two_models_and_a_lone_gpu(monkeypatch):
    gpus = [
        SimpleNamespace(id=n, platform="gpu", process_index=0, device_kind=kind)
        for n, kind in enumerate(["MI25", "MI60"])
    ]
    [finding] = transfers._mixed_hardware([*gpus, DEVICES[0]])
    assert finding.code == "mixed-hardware"
    assert "MI25: gpu:0; MI60: gpu:1" in finding.message
    assert not list(transfers._mixed_hardware([gpus[0], DEVICES[0]]))
    monkeypatch.setattr(transfers.machine, "attached", lambda: Machine((gpus[0],), tuple(DEVICES)))
    assert transfers.default_devices() == [gpus[0], DEVICES[0]]
