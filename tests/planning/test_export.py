import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import HOSTILE, mesh_of, struct
from tests.planning.test_plan import CONTAINERS, MESH, equinox_model, executed

COLUMNS = P(None, "model")
INIT = nnx.with_partitioning(nnx.initializers.ones, tuple(COLUMNS))


def bridged():
    model = nnx.bridge.to_linen(nnx.Linear, 8, 4, use_bias=False, kernel_init=INIT)
    with jax.set_mesh(mesh_of()):
        return model.init(jax.random.key(0), jnp.ones((1, 8)))["params"]


def hijax():
    with jax.set_mesh(mesh_of()), nnx.var_defaults(hijax=True):
        return nnx.Linear(8, 4, use_bias=False, kernel_init=INIT, rngs=nnx.Rngs(0))


def with_format():
    wanted = Format(Layout((0, 1)), NamedSharding(mesh_of(), COLUMNS))
    return {"kernel": nnx.Param(jnp.ones((8, 4)), out_sharding=wanted, eager_sharding=False)}


def bare_spec():
    return {"kernel": struct(8, 4, sharding=COLUMNS)}


@pytest.mark.parametrize("make", [bridged, hijax, with_format, bare_spec])
def test_every_kind_of_annotation_is_followed(make):
    tree, plan = make(), jv.Plan(MESH)
    assert [(x.path, x.shard_shape) for x in plan.preview(tree)] == [("kernel", (8, 2))]
    expected = [NamedSharding(mesh_of(), COLUMNS)]
    assert jax.tree.leaves(plan.shardings(tree)) == expected
    assert jax.tree.leaves(executed(plan)["shardings"](tree)) == expected
    assert jv.inspect(plan.abstract(tree)) == plan.preview(tree)


def test_a_hijax_model_is_placed_and_still_runs():
    model, plan = hijax(), jv.Plan(MESH, {"kernel": P("data")})
    placed = plan.place(model)
    assert placed.kernel.hijax
    assert jv.inspect(placed) == plan.preview(model)
    np.testing.assert_array_equal(placed(jnp.ones(8)), np.full(4, 8))


def test_exported_code_leaves_the_settings_of_equinox_alone():
    tree = {"model": equinox_model(), "rate": 0.5}
    plan = jv.Plan.preset("fsdp", tree, 8)
    exported = executed(plan)["shardings"](tree)
    assert exported["model"].layers[1].p is None
    assert eqx.tree_equal(exported, plan.shardings(tree))


def test_exported_code_warns_of_other_paths_and_shows_the_call_that_fits():
    parts = {"state": {"w": struct(8, 8)}, "batch": struct(8, 2)}
    plan = jv.Plan.preset("data parallel", parts, 8)
    code = executed(plan)
    with pytest.warns(UserWarning, match=r"No leaf matches the rules \['batch'\].*'0/w', '1'"):
        code["shardings"](tuple(parts.values()))
    call = plan.to_code(parts).splitlines()[-1].lstrip("# ")
    assert eval(call, code | parts) == plan.shardings(parts)


@pytest.mark.parametrize("name", [*HOSTILE, "a\nraise SystemExit", "class"])
def test_the_call_that_is_shown_stays_a_comment(name):
    plan = jv.Plan("2")
    added = plan.to_code({name: struct(2)}).removeprefix(plan.to_code())
    assert all(line.startswith("#") for line in added.strip().splitlines())


def test_exported_code_says_how_to_simulate_missing_devices():
    with pytest.raises(RuntimeError, match="'jax_num_cpu_devices', 64"):
        executed(jv.Plan("64"))


@pytest.mark.parametrize("make", CONTAINERS)
def test_abstract_is_the_placed_tree_without_its_values(make):
    tree = make()
    plan = jv.Plan.preset("fsdp", tree, 8)
    target = plan.abstract(tree)
    assert type(target) is type(tree)
    assert jv.inspect(target) == plan.preview(tree)
    assert all(x.info.abstract for x in jv.inspect(target) if x.info.placeable)


def test_abstract_nests_a_placement_by_its_paths():
    tree = {"a": {"key": jax.random.key(0), "w": np.ones(8)}}
    plan = jv.Plan("8", {"w": P("data")})
    assert plan.abstract(jv.inspect(tree)) == plan.abstract(tree)
    assert plan.abstract([jv.inspect(tree), np.ones(2)]) == plan.abstract([tree, np.ones(2)])


def test_paths_that_cannot_nest_are_named():
    with pytest.raises(ValueError, match="'a' and 'a/b' cannot both"):
        jv.Plan("2").abstract(jv.inspect({"a": struct(2), "a/b": struct(2)}))
