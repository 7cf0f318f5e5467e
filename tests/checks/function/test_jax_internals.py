"""What `check_function` takes for granted about JAX and Flax. A failure names what has changed."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

from jaxviz._jax_internals import flax_state, jaxpr_graph, jaxprs
from tests.helpers import mesh_of, output_of, python

X = np.arange(16, dtype="float32").reshape(8, 2)


def mapped(body, out_specs=P(), **options):  # noqa: B008
    return jax.shard_map(body, mesh=mesh_of(), in_specs=P("data"), out_specs=out_specs, **options)


def names(fn):
    return {eqn.primitive.name for eqn in jaxprs.equations(jax.make_jaxpr(fn)(X))}


def on_one_device(fn):
    with jaxprs.single_shards():
        jaxpr = jax.make_jaxpr(fn)(X)
    [result] = jax.jit(lambda x: jaxprs.Interpreter([]).run(jaxpr, x))(X)
    assert len(result.devices()) == 1
    return result


@pytest.mark.slow
def test_jaxviz_is_imported_without_them():
    code = "import sys, jaxviz; jaxviz.check_function; print(*sys.modules)"
    assert "jaxviz.checks.function.calls" not in output_of(python(code)).split()


def test_the_primitives_that_compute_have_these_names():
    known = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    listed = jaxprs.SHARD_SUMS | jaxprs.PRODUCTS | jaxprs.REDUCTIONS | jaxprs.ELEMENTWISE_MATH
    assert not (listed | jaxprs.DRAWS) - known


def test_calls_and_placements_have_these_names():
    sharding = jax.NamedSharding(mesh_of(), P("data"))
    assert names(lambda x: lax.with_sharding_constraint(x, sharding)) <= jaxprs.PLACEMENTS
    assert names(lambda x: jax.device_put(x, sharding)) <= jaxprs.PLACEMENTS
    assert names(jax.jit(jax.checkpoint(jax.nn.relu))) - jaxprs.CALLS == {"max"}
    varying = mapped(lambda x: lax.pcast(x, "model", to="varying"), P(("data", "model")))
    assert names(varying) - jaxprs.PLACEMENTS == {"shard_map"}


def test_a_shard_map_tells_its_axes_and_a_product_what_it_sums():
    [eqn] = jaxprs.shard_maps(jax.make_jaxpr(mapped(abs, P("data"), axis_names={"data"}))(X))
    assert jaxprs.manual_axes(eqn.params) == {"data": 4}
    [product] = jax.make_jaxpr(lambda x: lax.dot(x, X.T))(X).eqns
    assert [list(jaxprs.summed_dims(product, side)) for side in (0, 1)] == [[1], [0]]


def graph_of(fn):
    return jaxpr_graph.Graph(jax.make_jaxpr(fn)(X))


def test_the_primitives_that_move_values_have_these_names():
    known = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    listed = jaxpr_graph.COPIES | jaxpr_graph.JOINS | jaxpr_graph.EQUALIZING
    ours, newer = {"enter", "exit", "carry", "loop", "stacked"}, {"stack", "unstack"}
    assert not (listed | jaxpr_graph.SCATTERING) - ours - newer - known


def test_an_operation_and_its_transpose_share_a_site_that_no_other_has():
    def body(x):
        return lax.pmean(jnp.sum(x**2), "data") / 3

    divisions = [node for node in graph_of(jax.grad(mapped(body))).nodes if node.op == "div"]
    sites = {(x.inputs[1].constant, x.scope.is_backward): x.scope.site for x in divisions}
    assert sites[4, False] == sites[4, True] != sites[3, False] == sites[3, True]
    assert str(sites[3, True]).startswith("test_jax_internals.py:")
    assert all(node.scope.is_differentiated for node in divisions)


def test_a_draw_has_the_site_of_its_own_call():
    def draw(_):
        first = jax.random.bernoulli(jax.random.key(0), 0.5, (3,))
        return first, jax.random.bernoulli(jax.random.key(1), 0.5, (3,))

    first, second = (x.scope.site for x in graph_of(draw).nodes if x.op in jaxprs.DRAWS)
    assert second.line == first.line + 1


def test_a_pmap_is_told_from_a_shard_map():
    [pmap] = graph_of(jax.pmap(lambda x: lax.psum(x, "i"), "i")).shard_maps
    [other] = graph_of(mapped(abs, P("data"), check_vma=False)).shard_maps
    assert (pmap.is_pmap, pmap.sizes, other.is_pmap) == (True, {"i": 8}, False)


CONTROL_FLOW = {
    "scan": lambda x: lax.scan(lambda c, row: (c + row * x[0], c), x[1], x, reverse=True)[1],
    "while": lambda x: lax.while_loop(lambda c: c < x[7, 1], lambda c: c + x[1, 0], x[0, 0]),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "platform": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    "solve": lambda x: jnp.linalg.solve(x[:2], x[2]),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_is_interpreted_as_jax_runs_it(name):
    fn = CONTROL_FLOW[name]
    np.testing.assert_allclose(on_one_device(fn), jax.jit(fn)(X), rtol=1e-6)


def test_a_single_shard_is_the_whole_array():
    def body(x):
        return lax.psum(x.mean(), "data") + lax.axis_size("data") + lax.axis_index("data")

    assert on_one_device(mapped(body, check_vma=False)) == X.mean() + 1


def test_the_transpose_of_a_shard_map_is_left_to_jax():
    gradient = jax.grad(mapped(lambda x: lax.psum((x**2).sum(), "data")))
    np.testing.assert_allclose(on_one_device(gradient), 2 * X)


def test_a_ref_from_outside_is_a_constant_that_can_be_replaced():
    total, other = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.ones(()))

    def add(x):
        total[...] += x

    jaxpr = jax.make_jaxpr(add)(2.0)
    assert list(map(id, jaxprs.outside_refs(jaxpr))) == [id(total)]
    jaxprs.run_with_refs(jaxpr, [2.0], lambda _: other)
    assert (total[...], other[...]) == (0, 3)


def test_a_write_to_an_nnx_variable_can_be_kept_from_it():
    variable = nnx.Variable(jnp.zeros(()))
    with flax_state.variables_kept():
        variable[...] += 1
        assert variable[...] == 1
    assert variable[...] == 0


def test_an_nnx_object_from_outside_a_trace_can_be_kept_whole():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    @nnx.jit
    def shift(model, x):
        model.bias[...] += x[0]

    with flax_state.objects_kept(), pytest.raises(errors.TraceContextError):
        jax.make_jaxpr(lambda x: shift(model, x))(X)
    np.testing.assert_array_equal(model(X), X @ model.kernel[...])
