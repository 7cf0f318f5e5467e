import jax
import numpy as np
import pytest
from flax import nnx

import jaxviz as jv
from jaxviz import limits


def cyclic():
    tree = {"w": np.ones(8)}
    tree["left"] = tree["right"] = [tree]
    return tree


def nested(levels):
    tree = np.ones(8, "float32")
    for _ in range(levels):
        tree = {"a": tree}
    return tree


def deep_module():
    module = nnx.Module()
    for _ in range(3000):
        inner, module = module, nnx.Module()
        module.inner = inner
    return module


def cyclic_variable():
    module = nnx.Module()
    module.held = nnx.Variable({})
    held = module.held.get_raw_value()
    held["again"] = held
    return module


def stack_room(used=0):
    try:
        return stack_room(used + 1)
    except RecursionError:
        return used


PLAN = jv.Plan("2")
ENTRY_POINTS = {
    "inspect": jv.inspect,
    "device_map": jv.device_map,
    "layout": jv.layout,
    "mesh_map": jv.mesh_map,
    "diff": lambda tree: jv.diff({}, tree),
    "explore": jv.explore,
    "check": jv.check,
    "check_specs": lambda tree: jv.check_specs(tree, None, None),
    "check_function": lambda tree: jv.check_function(lambda x: x, tree),
    "check_replicas": jv.check_replicas,
    "dry_run": lambda tree: jv.dry_run(lambda x: x, tree, plan=PLAN),
    "dry_run result": lambda tree: jv.dry_run(lambda x: tree, np.ones(2), plan=PLAN),
    "out_specs": lambda tree: jv.dry_run(lambda x: x, np.ones(2), plan=PLAN, out_specs=tree),
    "sweep": lambda tree: jv.sweep(tree, PLAN),
    "from_tree": jv.Plan.from_tree,
    "preset": lambda tree: jv.Plan.preset("fsdp", tree, 2),
    **{name: getattr(PLAN, name) for name in ("preview", "check", "repair", "shardings", "place")},
}


@pytest.mark.parametrize("make", [cyclic, lambda: nested(3000)], ids=["cyclic", "deep"])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_endless_tree_is_refused_and_leaves_the_stack_alone(name, make):
    room = stack_room()
    with pytest.raises(ValueError, match="contains itself, or is nested past the limit of 200"):
        ENTRY_POINTS[name](make())
    assert stack_room() == room


@pytest.mark.parametrize("make", [deep_module, cyclic_variable])
def test_an_endless_nnx_object_is_refused(make):
    tree, room = make(), stack_room()
    with pytest.raises(ValueError, match="contains itself"):
        jv.inspect(tree)
    assert stack_room() == room


def test_the_stated_depth_is_the_real_one():
    tree = nested(limits.DEPTH)
    placed = jv.Plan("2", {"a": "data"}).place(tree)
    assert jax.tree.structure(placed) == jax.tree.structure(tree)
    assert jv.Plan.from_tree(placed).preview(tree) == jv.inspect(placed)
    with pytest.raises(ValueError, match="at a/a/a/a/a/a/…"):
        jv.inspect({"a": tree})
