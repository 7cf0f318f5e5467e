import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import mesh_of, shapes, struct

MESH = mesh_of()
axes = st.sampled_from([None, None, "data", "model", ("data", "model"), "nope"])
spec_leaves = st.none() | st.just(P()) | st.lists(axes, max_size=3).map(lambda entries: P(*entries))


def containers(inner):
    lists, dicts = st.lists(inner, max_size=2), st.dictionaries(st.sampled_from("ab"), inner)
    return lists | lists.map(tuple) | dicts | dicts.map(FrozenDict)


array_leaves = shapes.map(lambda shape: np.ones(shape, "float32")) | st.sampled_from([None, (8, 2)])
trees = st.recursive(array_leaves, containers, max_leaves=4)


@st.composite
def specs_for(draw, tree):
    """Mostly the tree's own structure, with a prefix or a mistake here and there."""
    choice = draw(st.integers(0, 9))
    if choice == 9:
        return draw(containers(spec_leaves))
    if choice == 8 or not isinstance(tree, list | tuple | dict | FrozenDict):
        return draw(spec_leaves)
    if isinstance(tree, list | tuple):
        return type(tree)(draw(specs_for(child)) for child in tree)
    return type(tree)({key: draw(specs_for(child)) for key, child in tree.items()})


def codes(report):
    return [(finding.code, *finding.paths) for finding in report.findings]


@pytest.mark.slow
@settings(max_examples=max(250, settings().max_examples))
@given(st.data(), trees)
def test_an_error_exactly_when_jit_raises(data, tree):
    specs = data.draw(specs_for(tree))
    try:
        shardings = jax.tree.map(lambda spec: NamedSharding(MESH, spec), specs)
        jax.jit(lambda x: x, out_shardings=shardings).lower(tree)
        raised = False
    except Exception:
        raised = True
    report = jv.check_specs(tree, specs, MESH)
    assert any(finding.severity == "error" for finding in report.findings) == raised, report


def test_all_four_mistakes_from_one_call():
    params = {"bias": struct(8), "conv": struct(3, 3, 8, 8), "dense": (8, 8)}
    tree = jax.eval_shape(lambda x: x, {"params": params, "opt": optax.EmptyState()})
    specs = {
        "params": FrozenDict(bias=P(None, None), conv=P(None, "data"), dense=P("data")),
        "opt": None,
    }
    report = jv.check_specs(tree, specs, MESH)
    assert codes(report) == [
        ("structure", "params"),
        ("rank", "params/bias"),
        ("indivisible", "params/conv"),
        ("shape-tuple", "params/dense"),
    ]
    card = report._repr_mimebundle_()["text/html"]
    assert "f32[3,3,8,8]" in card
    assert "FrozenDict" in card


def test_shardings_bring_their_own_mesh():
    tree = {"a": struct(4), "b": struct(4), "c": struct(4)}
    wide, usual = (
        NamedSharding(mesh_of({"x": 8}, jax.devices()[::-1]), P("x")),
        NamedSharding(MESH, P("data")),
    )
    report = jv.check_specs(tree, {"a": usual, "b": wide, "c": P()}, MESH)
    assert codes(report) == [("indivisible", "b"), ("mixed-devices", "b")]


def test_keys_and_names_in_the_wrong_place():
    report = jv.check_specs({"a": struct(4), "b": struct(4)}, {"a": ("data", None), "B": P()}, MESH)
    assert codes(report) == [("structure", "b"), ("structure", "B"), ("structure", "a")]
    assert report.findings[-1].fix == "write P('data', None)."


@pytest.mark.parametrize(
    "specs", [P("data"), {"w": P("data")}, {"w": nn.Partitioned(P("data"), ("x",))}]
)
def test_paths_leave_out_boxes(specs):
    tree = {"w": nn.Partitioned(struct(3), ("x",))}
    assert codes(jv.check_specs(tree, specs, {"data": 4})) == [("indivisible", "w")]


@pytest.mark.slow
def test_a_placement_and_a_plans_shardings():
    state = jv.example("mlp")
    shardings = jv.Plan.preset("fsdp", state, 8).shardings(state)
    assert jv.check_specs(state, shardings, None).ok
    with pytest.raises(ValueError, match="a mesh must be given"):
        jv.check_specs(state, P("data"), None)
    placement = jv.inspect({"a": [struct(3)], "b": struct(4)})
    report = jv.check_specs(placement, {"a": [P("data")], "b": P("data"), "empty": ()}, MESH)
    assert codes(report) == [("indivisible", "a/0")]


def test_specs_that_contain_themselves_are_refused():
    specs = {}
    specs["w"] = specs
    with pytest.raises(ValueError, match="contains itself"):
        jv.check_specs({"w": struct(4)}, specs, MESH)
