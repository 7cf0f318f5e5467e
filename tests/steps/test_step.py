"""A step is taken as it is written, and a dry run leaves it as it was."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import mesh_of, put, struct
from tests.steps.helpers import seen

EIGHT = jv.Plan("data=8")


def update(state, batch):
    return state * batch.sum()


def test_a_step_gives_what_the_released_spelling_gives():
    plan, given = jv.Plan("data=8", {"*": "data"}), (struct(64), struct(16))
    options = {"out_specs": P("data"), "donate_argnums": 0}
    step = jv.Step(update, *given, **options)
    new, old = jv.dry_run(step, plan=plan), jv.dry_run(update, *given, plan=plan, **options)
    assert (new.total_bytes, seen(new)) == (old.total_bytes, seen(old))
    assert new.output_bytes == 0
    assert set(jv.inspect(step).paths) == {"state", "batch"}
    assert plan.preview(step)["state"].shard_shape == (8,)


@pytest.mark.slow
@pytest.mark.parametrize(
    "jitted",
    [
        jax.jit(update, donate_argnums=0),
        jax.jit(update, donate_argnames="state"),
        functools.partial(jax.jit(update, donate_argnums=0)),
        nnx.jit(update, donate_argnums=0),
        eqx.filter_jit(update, donate="all"),
    ],
)
def test_a_steps_own_donation_counts_unless_it_is_overridden(jitted):
    given = struct(1024), struct(4)
    assert jv.dry_run(jitted, *given, plan=EIGHT).output_bytes == 0
    assert jv.dry_run(jv.Step(jitted, *given, donate_argnums=()), plan=EIGHT).output_bytes == 4096


@pytest.mark.slow
def test_a_steps_own_shardings_count_and_follow_a_plan_to_another_mesh(dry_run):
    rows, whole = (NamedSharding(mesh_of(), spec) for spec in (P("data"), P()))
    step = jv.Step(jax.jit(jnp.sin, in_shardings=rows, out_shardings=whole), struct(256))
    for plan, ways in ((None, 4), (jv.Plan("data=32, model=2"), 32)):
        run = dry_run(step, plan=plan)
        assert (run.argument_bytes, run.output_bytes) == (1024 // ways, 1024)
        assert seen(run) == [("all-gather", ("data",), 1024, 1)]
    overruled = dry_run(step, plan=jv.Plan("data=4, model=2", {"*": "model"}))
    assert overruled.argument_bytes == 512


def test_static_arguments_stay_static():
    @functools.partial(jax.jit, static_argnames="copies")
    def step(x, copies):
        return jnp.tile(x, copies)

    run = jv.dry_run(step, struct(8), 3, plan=EIGHT)
    assert (run.placement.paths, run.output_bytes) == (("x",), 96)


@pytest.mark.slow
def test_a_step_may_name_an_abstract_mesh(dry_run):
    mesh = AbstractMesh((16, 4), ("data", "expert"), (AxisType.Auto,) * 2)
    x = struct(64, 128, sharding=NamedSharding(mesh, P("data", "expert")))
    specs = {"in_specs": P("data", "expert"), "out_specs": P("data")}
    total = jax.shard_map(lambda x: lax.psum(x, "expert"), mesh=mesh, **specs)
    assert seen(dry_run(total, x)) == [("all-reduce", ("expert",), 512, 1)]
    gather = dry_run(lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh, P("data"))), x)
    assert seen(gather) == [("all-gather", ("expert",), 2048, 1)]


def test_a_step_over_several_meshes_takes_what_jax_says():
    def step(dense, experts):
        return jnp.einsum("df,efg->edg", dense, experts)

    dense = put((16, 16), "fsdp", "tp", mesh=mesh_of({"fsdp": 2, "tp": 4}))
    experts = put((8, 16, 16), "ep", mesh=mesh_of({"ep": 8}))
    real = jax.jit(step).lower(dense, experts).compile().memory_analysis()
    run = jv.dry_run(step, dense, experts)
    assert run.argument_bytes == real.argument_size_in_bytes
    assert run.temp_bytes == real.temp_size_in_bytes
    assert run.collectives


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_shard_map_defined_once_serves_dry_runs_and_real_calls_in_any_order(wrap):
    @jax.shard_map(in_specs=P("data"), out_specs=P())
    def total(x):
        return lax.psum(x.sum(), "data")

    step, x = wrap(lambda x: total(x)), put((64,), "data")
    for mesh in ("data=32, model=2", "data=4, model=2", "data=16"):
        run = jv.dry_run(step, x, plan=jv.Plan(mesh, {"x": "data"}))
        assert seen(run) == [("all-reduce", ("data",), 4, 1)]
        with jax.set_mesh(mesh_of()):
            assert step(x) == sum(range(64))


@pytest.mark.slow
def test_logical_axes_govern_the_constraints_inside_a_step():
    @jax.jit
    def step(x):
        return nn.with_logical_constraint(jnp.sin(x), ("batch", "seq"))

    def result_bytes(*rules):
        plan = jv.Plan("data=4, context=16", logical_axes=rules)
        return jv.dry_run(lambda x: step(x), struct(64, 64), plan=plan).output_bytes

    assert result_bytes(("batch", "data"), ("seq", "context")) == 2**14 // 64
    assert result_bytes(("batch", "data")) == 2**14 // 4
    with nn.logical_axis_rules([("batch", "context"), ("seq", "context")]):
        assert result_bytes(("batch", "data")) == 2**14 // 64
    assert not nn.get_logical_axis_rules()


def build(mesh):
    """Code that names its mesh throughout, with a batch that grows with the mesh."""
    rows, columns = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "model"))

    def step(weights, batch):
        hidden = lax.with_sharding_constraint(batch @ weights, rows)
        mean = jax.shard_map(
            lambda x: lax.pmean(x.mean(), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()
        )
        return weights - mean(hidden)

    given = struct(64, 64, sharding=columns), struct(mesh.size, 64, sharding=rows)
    return jv.Step(jax.jit(step, donate_argnums=0), *given)


@pytest.mark.slow
def test_a_step_is_built_for_each_mesh(dry_run):
    step = jv.Step.per_mesh(build)
    for data, model in ((4, 2), (16, 4)):
        run = dry_run(step, plan=jv.Plan({"data": data, "model": model}))
        assert run.placement["batch"].shard_shape == (model, 64)
        assert run.placement["weights"].shard_shape == (64, 64 // model)
        assert run.output_bytes == 0


@pytest.mark.slow
def test_a_sweep_builds_the_step_for_the_devices_that_it_is_given():
    step, plan = jv.Step.per_mesh(build), jv.Plan("data=2, model=1")
    found = jv.sweep(step, plan, devices=4, compiler="cpu")
    assert not found.rejected
    assert {c.shape for c in found.candidates} == {(4, 1), (2, 2), (1, 4)}
    assert all(c.max_bytes == c.run.argument_bytes for c in found.candidates)


@pytest.mark.slow
def test_the_explorer_builds_the_step_for_the_plan_that_it_shows():
    explorer = jv.explore(jv.Step.per_mesh(build), jv.Plan("data=4, model=2"))
    explorer.plan = explorer.plan.reshaped((16, 4))
    assert explorer.placement["batch"].shard_shape == (4, 64)
    assert explorer.dry_run().placement["batch"].shard_shape == (4, 64)
    explorer.close()


@pytest.mark.slow
def test_a_sweep_rejects_the_shapes_that_a_build_refuses():
    def choosy(mesh):
        assert mesh.shape["model"] == 1, "No tensor parallelism."
        return build(mesh)

    found = jv.sweep(jv.Step.per_mesh(choosy), jv.Plan("data=2, model=1"), compiler="cpu")
    assert [candidate.shape for candidate in found.candidates] == [(2, 1)]
    assert "No tensor parallelism." in found.rejected[1, 2]


@pytest.mark.slow
def test_a_build_that_goes_wrong_says_how_to_mend_it():
    with pytest.raises(TypeError, match=r"Return jv\.Step"):
        jv.dry_run(jv.Step.per_mesh(lambda mesh: update), plan=EIGHT)
    needs_fsdp = lambda mesh: jv.Step(jnp.sin, struct(mesh.shape["fsdp"]))  # noqa: E731
    with pytest.raises(KeyError, match="Name your own axes"):
        jv.inspect(jv.Step.per_mesh(needs_fsdp))
    assert jv.inspect(jv.Step.per_mesh(needs_fsdp, mesh="fsdp=16")).leaves[0].shape == (16,)


@pytest.mark.slow
def test_code_that_asks_its_mesh_takes_the_hardwares_branch():
    @functools.partial(jax.jit, static_argnums=0)
    def doubled_off_the_cpu(mesh, x):
        [platform] = {mesh.devices[0, 0].platform, *(d.platform for d in mesh.devices.flat)}
        return jnp.tile(x, {"cpu": 1, "gpu": 2, "tpu": 3}[platform])

    def build(mesh):
        meshes.extend([mesh, Mesh(mesh.devices.reshape(-1), "all")])
        x = struct(8, sharding=NamedSharding(mesh, P()))
        return jv.Step(lambda x: doubled_off_the_cpu(mesh, x), x)

    step, plan, meshes = jv.Step.per_mesh(build), jv.Plan("data=4, model=2"), []
    runs = [jv.dry_run(step, plan=plan, hardware=x, compiler="cpu") for x in ("h100", "tpu-v5e")]
    assert [run.output_bytes for run in runs] == [64, 96]
    assert doubled_off_the_cpu(mesh_of(), np.ones(8)).shape == (8,)
    assert all(list(mesh.devices.flat) == jax.devices() for mesh in meshes)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 64])
def test_a_build_may_make_a_second_mesh_from_the_devices(size):
    def build(mesh):
        devices = list(mesh.devices.flat)
        experts = jax.make_mesh((size,), ("expert",), (AxisType.Auto,), devices=devices)
        rows = NamedSharding(experts, P("expert"))
        x = struct(64, sharding=NamedSharding(mesh, P()))
        return jv.Step(lambda x: lax.with_sharding_constraint(x * 2, rows), x)

    run = jv.dry_run(jv.Step.per_mesh(build), plan=jv.Plan({"data": size}), hardware="tpu-v5e")
    assert run.output_bytes == 256 // size


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="XLA cannot partition it for the CPU")
def test_what_a_build_puts_in_host_memory_stays_there(dry_run):
    def build(mesh):
        device = NamedSharding(mesh, P("data"))
        places = (device, device.with_memory_kind("pinned_host"))
        given = [struct(1024, sharding=place) for place in places]
        return jv.Step(lambda w, opt: w - jax.device_put(opt, device), *given)

    assert dry_run(jv.Step.per_mesh(build), plan=jv.Plan("data=16")).argument_bytes == 256
