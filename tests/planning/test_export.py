import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.placement.trees import flatten
from tests.helpers import HOSTILE, any_rules, any_trees, mesh_of, struct
from tests.planning.test_plan import (
    CONTAINERS,
    MESH,
    annotated_nnx,
    equinox_model,
    executed,
    train_state,
)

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
    for code in (executed(plan), executed(plan, tree)):
        assert jax.tree.leaves(code["shardings"](tree)) == expected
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
    for code in (executed(plan), executed(plan, tree)):
        exported = code["shardings"](tree)
        assert exported["model"].layers[1].p is None
        assert eqx.tree_equal(exported, plan.shardings(tree))


def shared_layers():
    layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, layer)
    layer.owner = nnx.data(model)
    return model


def specs_in(shardings):
    return [(x.path, x.value.mesh, x.value.spec) for x in flatten(shardings)[0]]


@pytest.mark.parametrize("make", [*CONTAINERS, equinox_model, lambda: np.ones(8), shared_layers])
def test_code_for_one_tree_gives_that_tree_the_plans_shardings(make):
    tree = make()
    logical_axes = {"embed": "data", "mlp": "model"}
    for plan in (jv.Plan.preset("fsdp", tree, 8), jv.Plan(MESH, logical_axes=logical_axes)):
        exported = executed(plan, tree)["shardings"](tree)
        assert type(exported) is type(plan.shardings(tree))
        assert specs_in(exported) == specs_in(plan.shardings(tree))


@given(any_trees, any_rules)
def test_code_for_any_dict_follows_any_rules(tree, rules):
    plan = jv.Plan("a=2, b=2, c=2", rules).repair(tree)
    with warnings.catch_warnings(action="ignore"):  # Of rules that match nothing.
        assert executed(plan, tree)["shardings"](tree) == plan.shardings(tree)


@pytest.mark.parametrize("make", [train_state, annotated_nnx, lambda: {"w": struct(8, 8)}])
def test_code_for_a_usual_tree_on_gpus_is_short_and_suggests_no_call_that_fails(make):
    tree = make()
    code = jv.Plan.preset("fsdp", tree, 8).to_code(tree, hardware="h100")
    assert len(code.splitlines()) <= 48
    assert ("shardings({" in code) == (type(tree) is dict)


def test_use_plan_sets_the_mesh_and_flaxs_rules_only_inside():
    code = executed(jv.Plan(MESH, logical_axes={"embed": "model"}))
    with code["use_plan"]():
        assert jax.sharding.get_mesh() == code["mesh"]
        assert linen.logical_to_mesh_axes(("embed",)) == P("model")
    assert jax.sharding.get_abstract_mesh().empty
    assert not linen.get_logical_axis_rules()


def test_exported_code_warns_of_other_paths_and_shows_the_call_that_fits():
    parts = {"state": {"w": struct(8, 8)}, "batch": struct(8, 2)}
    plan = jv.Plan.preset("data parallel", parts, 8)
    for code in (executed(plan), executed(plan, parts)):
        with pytest.warns(UserWarning, match=r"No leaf matches the rule.*'batch'.*'0/w', '1'"):
            code["shardings"](tuple(parts.values()))
    call = plan.to_code(parts).splitlines()[-1].lstrip("# ")
    assert eval(call, code | parts) == plan.shardings(parts)


@pytest.mark.parametrize("name", [*HOSTILE, "a\nraise SystemExit", "class"])
def test_the_call_that_is_shown_stays_a_comment(name):
    plan = jv.Plan("2")
    added = plan.to_code({name: struct(2)}).removeprefix(plan.to_code([struct(2)]))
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
