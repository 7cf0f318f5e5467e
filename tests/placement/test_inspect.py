import dataclasses
import pickle
import socket

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.figures.reading import header
from tests.helpers import (
    any_trees,
    mesh_of,
    output_of,
    put,
    python,
    real_bytes,
    sharded_arrays,
    struct,
)


def paths(tree):
    return [leaf.path for leaf in jv.inspect(tree).leaves]


def only(tree):
    [leaf] = jv.inspect(tree).leaves
    return leaf


def by_id(placement):
    return {device.id: nbytes for device, nbytes in placement.bytes_per_device.items()}


@given(sharded_arrays())
def test_shards_agree_with_jax(array):
    leaf = only(array)
    assert (leaf.shape, leaf.dtype, leaf.spec) == (array.shape, array.dtype, array.sharding.spec)
    assert [d.id for d in leaf.devices] == [d.id for d in array.sharding.mesh.devices.flat]
    for shard in array.addressable_shards:
        assert leaf.index(shard.device) == shard.index
        assert (leaf.shard_shape, leaf.shard_bytes) == (shard.data.shape, shard.data.nbytes)


@given(st.lists(sharded_arrays(), max_size=4))
def test_bytes_per_device_agree_with_jax(arrays):
    assert by_id(jv.inspect(arrays)) == real_bytes(arrays)


@given(any_trees)
def test_every_leaf_has_its_own_path(tree):
    assert len(set(paths(tree))) == len(jax.tree.leaves(tree))


def test_it_reads_metadata_only(caplog):
    tree = {"w": put((8, 4), "data"), "key": jax.random.key(0), "host": np.ones(3)}
    before = len(jax.live_arrays())
    with jax.transfer_guard("disallow_explicit"), jax.log_compiles():
        jv.device_map(tree)
    assert len(jax.live_arrays()) <= before
    assert not caplog.records


def test_equivalent_specs_are_equal():
    short, long = only(put((8, 2), "data")), only(put((8, 2), "data", None))
    assert short == long
    assert short.spec == P("data")
    assert short.spec == P("data", None)
    assert short.spec != P("model")
    assert tuple(short.spec) == ("data", None)


def test_one_device_is_not_called_replicated():
    loose, pinned = only(jnp.ones(3)), only(jax.device_put(np.ones(3), jax.devices()[5]))
    assert (loose.spec, loose.committed, loose.devices) == (None, False, (jv.Device(0, "cpu", 0),))
    assert (pinned.committed, pinned.devices[0].id) == (True, 5)
    assert jv.Device(0, "cpu", 0) != jv.Device(0, "gpu", 0)
    with pytest.raises(KeyError, match="not on cpu:0"):
        pinned.index(loose.devices[0])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_count_their_data(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 4)
    assert only(keys).shard_bytes == jax.random.key_data(keys).nbytes


@pytest.mark.parametrize(("dtype", "nbytes"), [("int4", 4), ("uint2", 2), ("float4_e2m1fn", 4)])
def test_narrow_types_count_as_packed(dtype, nbytes):
    assert only(struct(7, dtype=getattr(jnp, dtype))).nbytes == nbytes


def test_leaves_on_no_device_are_kept_and_say_why():
    @dataclasses.dataclass
    class Plain:
        w: jax.Array

    gone = put((8,), "data")
    gone.delete()
    tree = {
        "deleted": gone,
        "numpy": np.ones((2, 3)),
        "step": 0,
        "float0": np.zeros(3, jax.dtypes.float0),
        "words": np.array(["a"]),
        "function": len,
        "plain": Plain(jnp.ones(2)),
        "struct": struct(4),
        "indivisible": struct(3, sharding=NamedSharding(mesh_of(), P("data"))),
        "unconstrained": struct(8, sharding=NamedSharding(mesh_of(), P(P.UNCONSTRAINED))),
    }
    placement = jv.inspect(tree)
    assert {leaf.path: leaf.status for leaf in placement} == {
        "deleted": "deleted",
        **dict.fromkeys(["numpy", "step", "float0"], "host"),
        **dict.fromkeys(["words", "function", "plain"], "not-array"),
        "struct": "unplaced",
        **dict.fromkeys(["indivisible", "unconstrained"], "invalid"),
    }
    assert not placement.bytes_per_device
    assert "register_dataclass" in placement["plain"].note
    assert "does not divide" in placement["indivisible"].note
    assert len(jv.device_map(tree).data[0].z) == len(tree)


def test_a_bare_spec_becomes_an_annotation():
    """Fails if JAX moves the private attribute that holds the spec."""
    tree = {"w": struct(8, 2, sharding=P("data"))}
    assert only(tree).status == "unplaced"
    assert jv.Plan({"data": 4}).preview(tree)["w"].shard_shape == (2, 2)


def test_an_abstract_mesh_has_planned_devices():
    sharding = NamedSharding(AbstractMesh((64, 4), ("x", "y")), P("y", "x"))
    leaf = only(struct(8, 128, sharding=sharding))
    assert leaf.shard_shape == sharding.shard_shape((8, 128))
    assert leaf.devices[5] == jv.Device(5, "planned")
    assert leaf.index(leaf.devices[5]) == (slice(2, 4), slice(2, 4))


def test_an_array_at_two_paths_counts_once_but_a_struct_twice():
    array = put((8,), "data")
    tied = jv.inspect({"a": array, "b": array})
    assert (tied["b"].tied_to, by_id(tied)) == ("a", real_bytes([array]))
    twice = [struct(8, sharding=array.sharding)] * 2
    assert by_id(jv.inspect(twice)) == real_bytes([array, array])


def test_pinned_host_lists_devices_but_takes_none_of_their_memory():
    sharding = NamedSharding(mesh_of(), P("data"), memory_kind="pinned_host")
    placement = jv.inspect(jax.device_put(np.ones(8), sharding))
    assert (len(placement.leaves[0].devices), placement.leaves[0].memory_kind) == (8, "pinned_host")
    assert set(placement.bytes_per_device.values()) == {0}


def test_unreduced_shards_are_partial_sums_and_can_be_placed():
    mesh = mesh_of(kind=AxisType.Explicit)
    a, b = put((8, 4), "data", "model", mesh=mesh), put((4, 2), "model", mesh=mesh)
    with jax.set_mesh(mesh):
        partial = jnp.einsum("ij,jk->ik", a, b, out_sharding=P("data", None, unreduced={"model"}))
    assert by_id(jv.inspect(partial)) == dict.fromkeys(range(8), 16)
    title = jv.layout(partial).layout.title.text
    assert "partial sums" in title
    assert "No replicas" in title
    np.testing.assert_array_equal(jv.Plan("2").place(partial), np.array(a) @ np.array(b))


def test_refs_are_read_and_placed():
    assert only(jv.Plan("2").place(jax.new_ref(jnp.ones(2)))).shard_shape == (2,)
    ref = jax.new_ref(put((8,), "data"))
    assert only(ref).shard_shape == (2,)
    placed = jv.Plan("2", {"*": P("data")}).place(ref)
    assert isinstance(placed, jax.Ref)
    assert only(placed).shard_shape == (4,)


def test_pmap_output():
    array = jax.pmap(lambda x: x)(np.ones((8, 3)))
    assert by_id(jv.inspect(array)) == real_bytes([array])


def test_a_sharding_without_axis_names():
    """Reshaping a sharded dimension into two gives shards that no spec on the mesh describes."""
    array = jax.jit(lambda x: x.reshape(2, 4))(put((8,), "x", mesh=mesh_of({"x": 8})))
    leaf = only(array)
    for shard in array.addressable_shards:
        assert leaf.index(shard.device) == shard.index


def test_a_tracer_says_what_to_do():
    with pytest.raises(TypeError, match=r"w is a tracer.*inspect_array_sharding"):
        jax.jit(lambda w: jv.inspect({"w": w}))(1.0)


def test_linen_train_state_leaves_out_boxes():
    model = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.zeros, (None, "model")))
    params = model.init(jax.random.key(0), jnp.ones((1, 2)))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1, 0.9))
    assert paths(state) == [
        *("step", "params/bias", "params/kernel"),
        *("opt_state/0/trace/bias", "opt_state/0/trace/kernel"),
    ]


def test_a_key_called_value_is_kept():
    assert paths({"value": nnx.Param({"value": jnp.ones(1)})}) == ["value/value"]


def test_a_cyclic_nnx_module_with_tied_weights():
    class Loop(nnx.Module):
        def __init__(self):
            self.a = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.b = self.a
            self.me = self

    model = Loop()
    assert paths({"m": model, "other": model.a}) == ["m/a/bias", "m/a/kernel"]
    placed = jv.Plan("4", {"kernel": P("data")}).place({"m": model, "other": model.a})
    assert placed["m"].me is placed["m"]
    assert placed["other"] is placed["m"].b
    assert placed["other"].kernel[...].sharding.spec == P("data")


def test_optax_states_with_masks_and_factors():
    params = {"w": jnp.ones((128, 256)), "b": jnp.ones(4)}
    state = optax.masked(optax.adafactor(0.1), {"w": True, "b": False}).init(params)
    assert [leaf.shape for leaf in jv.inspect(state)] == [x.shape for x in jax.tree.leaves(state)]


def test_equinox_keeps_function_leaves():
    placement = jv.inspect(eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0)))
    assert placement["layers/0/weight"].shape == (4, 2)
    assert placement["activation"].status == "not-array"


def test_a_missing_path_suggests_one():
    with pytest.raises(KeyError, match="Did you mean 'a/kernel'"):
        jv.inspect({"a": {"kernel": 1}})["a/kernal"]


def test_records_print_as_text_and_pickle():
    placement = jv.inspect({"layers": [put((8, 2), "data") for _ in range(3)]})
    assert "8 simulated CPU devices" in str(placement)
    assert "layers/*  3 × f32[8,2]  P('data', None)  48 B" in str(placement)
    assert pickle.loads(pickle.dumps(placement)) == placement


@pytest.mark.slow
def test_too_many_leaves_are_refused():
    with pytest.raises(ValueError, match="limit of 500,000"):
        jv.inspect([0] * 500_001)


WORKER = """
import sys, jax, numpy as np, jaxviz as jv
address, rank, path = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
exec(jv.Plan("host=2, local=2", {"w": "local, host"}).to_code())
sharding = shardings({"w": np.ones((4, 4))})["w"]
array = jax.make_array_from_callback((4, 4), sharding, lambda _: np.ones((2, 2), "float32"))
assert "num_partitions = 4" in jax.jit(jax.numpy.sum).lower(array).as_text()
placement = jv.inspect({"w": array})
for device, index in sharding.devices_indices_map((4, 4)).items():
    assert placement["w"].index(device) == index
placement.save(path + rank)
"""


@pytest.mark.slow
def test_an_array_that_spans_processes_on_an_exported_mesh(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [python(WORKER, address, rank, tmp_path / "s") for rank in (0, 1)]
    try:
        list(map(output_of, workers))
    finally:
        for worker in workers:
            worker.kill()
    placement = jv.load(tmp_path / "s0")
    assert placement == jv.load(tmp_path / "s1")
    assert [device.process for device in placement["w"].devices] == [0, 0, 1, 1]
    assert header(jv.device_map(placement), "host") == ["0", "1"]
    assert "Crossing hosts: 'host'." in jv.mesh_map(placement).layout.title.text
    assert (
        "Nothing moved"
        in jv.diff(placement, jv.Plan.from_tree(placement).preview(placement)).layout.title.text
    )


def test_a_record_inside_a_tree_stands_for_its_leaves():
    tied = put((8, 4), "data")
    record = jv.inspect({"a": tied, "b": {"c": tied}})
    tree = {"params": record, "opt": [record], "batch": np.ones(8, "float32")}
    placement = jv.inspect(tree)
    assert placement["params/b/c"].tied_to == "params/a"
    assert placement["opt/0/a"].info.optimizer
    assert set(placement.bytes_per_device.values()) == {2 * 32}
    assert jv.inspect([record["b/c"]]).leaves[0].tied_to is None
    plan = jv.Plan("data=8", {"*": "data"})
    assert max(plan.preview(tree).bytes_per_device.values()) == 4 * 16 + 4
    assert plan.shardings(tree)["params"]["b/c"].spec == P("data")
    assert jv.dry_run(lambda params: params["a"].sum(), record).collectives[0].axes == ("data",)
    with pytest.raises(ValueError, match="Pass the tree itself"):
        plan.place(tree)
