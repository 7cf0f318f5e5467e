"""Dry runs, on the CPU's compiler and, where the cuda-compiler extra is installed, on CUDA's."""

import inspect
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz._jax_internals import xla
from tests.helpers import fitting, mesh_of, mesh_sizes, output_of, put, python, struct
from tests.steps.helpers import bf16, codes, needs_cuda, seen

CUBE = {"a": 2, "b": 4, "c": 2}


def matmul(a, b):
    return a @ b


def per_device(fn, spec=None):
    spec = spec or P("x")
    return lambda x: jax.shard_map(fn, in_specs=spec, out_specs=spec, check_vma=False)(x)


def summed(x):
    return jnp.sin(lax.psum(x, "x"))


def on_four(dry_run, fn, **options):
    return dry_run(per_device(fn), struct(4, 256), plan=jv.Plan("x=4", {"*": "x"}), **options)


@pytest.mark.parametrize(
    ("a", "b", "c", "expected"),
    [
        (P("x"), P(), P("x"), []),
        (P("x"), P("x"), P("x"), [("all-gather", ("x",), 2 * 512 * 1024, 1)]),
        (P(None, "x"), P("x"), P(), [("all-reduce", ("x",), 2 * 2048 * 1024, 1)]),
        (P(None, "x"), P("x"), P("x"), [("reduce-scatter", ("x",), 2 * 2048 * 1024, 1)]),
        (P(None, "x"), P("x"), P(None, "x"), [("reduce-scatter", ("x",), 2 * 2048 * 1024, 1)]),
    ],
)
def test_the_textbook_matmuls(dry_run, a, b, c, expected):
    plan = jv.Plan({"x": 16}, {"a": a, "b": b})
    run = dry_run(matmul, bf16(2048, 512), bf16(512, 1024), plan=plan, out_specs=c)
    assert seen(run) == expected
    assert run.ok
    assert not run.unread
    assert run.compiler == dry_run.keywords["compiler"]
    assert run.compiler.upper() in str(run)
    line = f"test_dry_run.py:{inspect.getsourcelines(matmul)[1] + 1}"
    assert all(c.source == line and c.seconds is None for c in run.collectives)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data(), mesh_sizes)
@pytest.mark.parametrize("compiler", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_argument_bytes_are_the_previews(compiler, data, sizes):
    drawn = data.draw(st.lists(fitting(sizes, max_rank=3), min_size=1, max_size=4))
    dtypes = st.sampled_from(["float32", "bfloat16", "int8", "bool"])
    arrays = [struct(*shape, dtype=data.draw(dtypes)) for shape, _ in drawn]
    tree = {"w": arrays, "step": 3, "host": np.ones(5), "key": jax.random.key(0), "name": "x"}
    plan = jv.Plan(sizes, {f"tree/w/{n}": spec for n, (_, spec) in enumerate(drawn)})
    run = jv.dry_run(lambda tree: tree["step"] + 1, tree, plan=plan, compiler=compiler)
    preview = plan.preview({"tree": tree})
    assert run.argument_bytes == max(preview.bytes_per_device.values())
    assert run.placement.bytes_per_device == preview.bytes_per_device


@pytest.mark.parametrize("axes", [("a",), ("b",), ("c",), ("a", "c"), ("b", "c"), ("a", "b", "c")])
def test_each_explicit_collective_is_read_with_its_axes(dry_run, axes):
    n = math.prod(CUBE[axis] for axis in axes)
    operations = {
        "all-reduce": lambda x: lax.psum(x, axes),
        "all-gather": lambda x: lax.all_gather(x, axes),
        "reduce-scatter": lambda x: lax.psum_scatter(x, axes, tiled=True),
        "all-to-all": lambda x: lax.all_to_all(x, axes, 0, 0, tiled=True),
        "collective-permute": lambda x: lax.ppermute(x, axes, [(i, n - 1 - i) for i in range(n)]),
    }
    spec = P(tuple(CUBE))
    every = per_device(lambda x: [operation(x) for operation in operations.values()], spec)
    run = dry_run(every, bf16(16 * 64, 8), plan=jv.Plan(CUBE, {"x": spec}))
    assert sorted(seen(run)) == [
        (kind, axes, 1024 * (n if kind == "all-gather" else 1), 1) for kind in sorted(operations)
    ]


@pytest.mark.slow
@settings(max_examples=30)
@given(st.permutations("abc"), st.integers(0, 3), st.integers(1, 2))
def test_dropping_axes_from_a_spec_gathers_along_just_those(order, cut, dropped):
    """Permuted axes make XLA write its groups with reordered ids and parts of axes."""
    longer, other = sorted([order[:cut], order[cut:]], key=len, reverse=True)
    before, after = (P(tuple(x) or None, tuple(other) or None) for x in (longer, longer[:-dropped]))
    plan = jv.Plan({"a": 2, "b": 4, "c": 3}, {"x": before})
    run = jv.dry_run(lambda x: x + 1, struct(48, 48), plan=plan, out_specs=after)
    tile = plan.replace(rules={"*": after}).preview(struct(48, 48)).leaves[0].shard_bytes
    assert seen(run) == [("all-gather", tuple(sorted(longer[-dropped:])), tile, 1)]


def test_a_slice_along_another_axis_is_no_reduce_scatter():
    def keep_a_quarter(x):
        return lax.dynamic_slice_in_dim(lax.psum(x, "x"), lax.axis_index("y") * 4, 4)

    spec = P(("x", "y"))
    plan = jv.Plan("x=4, y=4", {"x": spec})
    run = jv.dry_run(per_device(keep_a_quarter, spec), struct(256), plan=plan)
    assert seen(run) == [("all-reduce", ("x",), 64, 1)]


def test_a_device_that_talks_to_itself_sends_nothing(dry_run):
    assert not on_four(dry_run, lambda x: lax.ppermute(x, "x", [(1, 1)])).collectives
    lone = dry_run(per_device(summed), struct(4), plan=jv.Plan("x=1", {"x": "x"}))
    assert not lone.collectives
    assert lone.ok
    assert not lone.unread
    assert lone.argument_bytes == 16


def scanned(fn, length):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=length)[0]


def stepping(x):
    return lax.while_loop(lambda c: c[0] <= 10, lambda c: (c[0] + 3, summed(c[1])), (1, x))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "executions"),
    [
        (scanned(summed, 7), 7),
        (scanned(summed, 1), 1),
        (scanned(scanned(summed, 3), 5), 15),
        (lambda x: scanned(summed, 2)(scanned(summed, 9)(x)), 11),
        (lambda x: lax.fori_loop(2, 8, lambda _, x: summed(x), x), 6),
        (stepping, 4),
    ],
)
def test_loops_are_multiplied_out(dry_run, fn, executions):
    run = on_four(dry_run, fn, hardware="h100")
    assert sum(c.count for c in run.collectives) == executions
    assert not run.findings
    assert run.seconds == pytest.approx(executions * run.collectives[0].seconds)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.while_loop(lambda x: x[0, 0] < 9, summed, x),
        lambda x: lax.while_loop(lambda x: x[0, 0] < 9, scanned(summed, 3), x),
        lambda x: lax.cond(x[0, 0] < 9, summed, jnp.cos, x),
    ],
)
def test_a_count_that_the_data_decides_is_not_guessed(dry_run, fn):
    run = on_four(dry_run, fn)
    assert seen(run) == [("all-reduce", ("x",), 1024, None)]
    assert codes(run) == [("partly-checked", "note")]
    assert "count unknown" in str(run)


@pytest.mark.slow
def test_remat_gathers_the_weights_again(dry_run):
    def gathers(wrap):
        def layer(x, w):
            w = lax.with_sharding_constraint(w, P())
            return jnp.tanh(lax.with_sharding_constraint(x @ w, P("x"))), None

        def step(weights, x):
            return jax.grad(lambda w: lax.scan(wrap(layer), x, w)[0].sum())(weights)

        plan = jv.Plan("x=4", {"weights": P(None, "x"), "x": P("x")})
        run = dry_run(step, struct(6, 64, 64), struct(32, 64), plan=plan)
        return sum(c.count * c.bytes for c in run.collectives if c.kind == "all-gather")

    assert (gathers(lambda f: f), gathers(jax.checkpoint)) == (6 * 2**14, 12 * 2**14)


def test_explicit_axes(dry_run):
    plan = jv.Plan("x=4", {"a": P(None, "x"), "b": P("x")}, axis_types="Explicit")
    run = dry_run(lambda a, b: jnp.dot(a, b, out_sharding=P()), *[struct(64, 64)] * 2, plan=plan)
    assert seen(run) == [("all-reduce", ("x",), 2**14, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_an_nnx_update_in_place_is_not_optimised_away(dry_run, wrap):
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    model = nnx.Linear(64, 32, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    before = np.array(model.kernel[...])
    arguments, plan = (model, optimizer, struct(16, 64)), jv.Plan("data=4", {"x": "data"})
    run = dry_run(wrap(step), *arguments, plan=plan)
    assert sum(c.bytes for c in run.collectives) == before.nbytes + 4
    assert run.output_bytes >= 3 * before.nbytes
    assert dry_run(wrap(step), *arguments, plan=plan, donate_argnums=(0, 1)).output_bytes < 100
    assert "optimizer/opt_state/0/mu/kernel" in run.placement
    np.testing.assert_array_equal(model.kernel[...], before)


@pytest.mark.slow
def test_equinox_modules_refs_and_snapshots_are_arguments_too():
    plan = jv.Plan("x=4", {"x": "x"})
    model = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))
    run = jv.dry_run(lambda m, x: (m, jax.vmap(m)(x).sum()), model, struct(4, 8), plan=plan)
    assert seen(run) == [("all-reduce", ("x",), 4, 1)]

    def add(total, x):
        total[...] += x.sum()

    assert jv.dry_run(add, jax.new_ref(jnp.zeros(())), struct(4), plan=plan).collectives
    saved = jv.inspect({"h.0": {"x": bf16(8)}, "key": jax.random.key(0)})
    run = jv.dry_run(lambda *trees: trees[0]["h.0/x"].max(), saved, plan=plan)
    assert run.placement["trees/0/h.0/x"].shard_bytes == 4
    assert run.argument_bytes == 12


def test_without_a_plan_arguments_keep_their_shardings(dry_run):
    mesh = AbstractMesh((64, 8), ("data", "model"), (AxisType.Auto,) * 2)
    a = struct(64, 64, sharding=NamedSharding(mesh, P("data", "model")))
    assert seen(dry_run(lambda a, scale: a.sum(1) * scale, a, np.ones(64))) == [
        ("all-reduce", ("model",), 4, 1)
    ]
    real = put((8, 8), "data")
    assert seen(dry_run(jnp.sum, real)) == [("all-reduce", ("data",), 4, 1)]


@pytest.mark.slow
def test_a_step_may_name_the_mesh_that_its_arguments_are_on():
    mesh = mesh_of(devices=jax.devices()[::-1])

    def step(x):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P()))

    x = put((8, 8), "model", mesh=mesh)
    with jax.set_mesh(mesh):
        assert seen(jv.dry_run(step, x)) == [("all-gather", ("model",), 256, 1)]
        with pytest.raises(ValueError, match="use bare specs"):
            jv.dry_run(step, x, plan=jv.Plan("data=64, model=2"))


@pytest.mark.slow
def test_a_jitted_step_follows_bare_specs_and_refuses_another_shape_of_its_mesh(dry_run):
    x, plan = struct(64, 64), jv.Plan("data=4, model=2", {"a": "data"})
    bare = jax.jit(jnp.sin, in_shardings=P("data"), out_shardings=P())
    assert seen(dry_run(lambda a: bare(a), x, plan=plan)) == [("all-gather", ("data",), 2**14, 1)]
    named = jax.jit(jnp.sum, in_shardings=NamedSharding(mesh_of(), P("data")))
    assert jv.dry_run(named, x, plan=plan).collectives
    for mesh in ("data=2, model=4", "data=256, model=2"):
        with pytest.raises(ValueError, match="per_mesh") as caught:
            dry_run(lambda a: named(a), struct(512, 64), plan=plan.replace(mesh=mesh))
        assert len(str(caught.value)) < 600
    with pytest.raises(TypeError, match=r"functools\.partial"):
        dry_run(lambda a, train: a if train else -a, x, True, plan=plan)


def test_donated_state_comes_back_placed_as_it_went_in(dry_run):
    def zero_1(w, opt, batch):
        opt = {"mu": opt["mu"] + batch.T @ batch}
        return (w - opt["mu"], opt), batch.sum()

    plan = jv.Plan("data=8", {"mu": "data", "batch": "data"})
    w = struct(512, 512)
    run = dry_run(zero_1, w, {"mu": w}, struct(1024, 512), plan=plan, donate_argnums=(0, 1))
    assert ("all-gather", ("data",), 2**20, 1) in seen(run)
    assert run.output_bytes < 100


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="XLA cannot partition it for the CPU")
def test_offloaded_arguments_are_not_device_memory(dry_run):
    def step(w, opt):
        opt = jax.device_put(opt, jax.memory.Space.Device) + w
        return w - opt, jax.device_put(opt, jax.memory.Space.Host)

    device = NamedSharding(mesh_of(), P("data"))
    host = device.with_memory_kind("pinned_host")
    arguments = [struct(1024, 1024, sharding=sharding) for sharding in (device, host)]
    for out_specs in (None, (device, host)):
        run = dry_run(step, *arguments, donate_argnums=(0, 1), out_specs=out_specs)
        assert run.argument_bytes == 2**20
        assert run.output_bytes < 100


def test_a_rule_that_matches_no_argument_is_reported():
    plan, arguments = jv.Plan("x=4", {"weights": "x"}), (struct(8, 8), struct(8, 8))
    assert codes(jv.dry_run(matmul, *arguments, plan=plan)) == [("unused-rule", "warning")]
    assert "'weights' matches no leaf" in str(jv.sweep(arguments, plan))


def test_a_scanned_weights_gather_has_the_line_that_uses_it(dry_run):
    def step(weights, x):
        def layer(x, w):
            return lax.with_sharding_constraint(matmul(x, w), P("x")), None

        return lax.scan(layer, x, weights)[0]

    plan = jv.Plan("x=4", {"weights": P(None, "x"), "x": P("x")})
    [gather] = dry_run(step, struct(3, 64, 64), struct(4096, 64), plan=plan).collectives
    assert (gather.count, gather.code) == (3, "return a @ b")


def test_nothing_is_executed_donated_or_allocated():
    calls, x = [], put((8, 8), "data")

    def step(x, huge):
        jax.debug.callback(calls.append, x.sum())
        return x + 1, huge + 1

    run = jv.dry_run(step, x, struct(2**20, 2**20), donate_argnums=(0, 1))
    jax.effects_barrier()
    assert not calls
    assert not x.is_deleted()
    assert run.argument_bytes > 2**42


def test_the_worker_compiles_as_jit_does_on_real_devices():
    mesh = mesh_of({"x": 4, "y": 2})
    a, b = (struct(64, 64, sharding=NamedSharding(mesh, s)) for s in (P("x", "y"), P("y", "x")))

    def step(a, b):
        return jnp.tanh(a @ b) + a, b.sum(0)

    real = jax.jit(step, donate_argnums=0).lower(a, b).compile().memory_analysis()
    run = jv.dry_run(step, a, b, donate_argnums=0)
    assert run.argument_bytes == real.argument_size_in_bytes
    assert run.output_bytes == real.output_size_in_bytes - real.alias_size_in_bytes
    assert run.temp_bytes == real.temp_size_in_bytes


@pytest.mark.slow
def test_a_whole_training_step(dry_run):
    step = jv.training_step("transformer", batch=1024, length=32, compute_dtype="float32")
    run = dry_run(step, plan=jv.Plan.preset("fsdp", step, 16))
    assert not run.findings
    assert run.temp_bytes > run.argument_bytes > 100 * run.output_bytes
    assert {c.count for c in run.collectives} == {1, 4}
    assert {"all-gather", "reduce-scatter"} <= {c.kind for c in run.collectives}
    assert all("models" in c.source for c in run.collectives)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jv.dry_run(struct(2), matmul), TypeError, "It comes first"),
        (lambda: jv.dry_run(matmul, struct(2)), TypeError, "missing a required argument: 'b'"),
        (lambda: jv.dry_run(jnp.sum, struct(2), plan={"x": 2}), TypeError, "jv.Plan"),
        (
            lambda: jv.dry_run(jnp.sum, struct(3), plan=jv.Plan("x=2", {"a": "x"})),
            ValueError,
            "pad",
        ),
        (lambda: jv.dry_run(jnp.sum, put((8,)), donate_argnums=1), ValueError, "from 0"),
        (lambda: jv.dry_run(jnp.sum, put((8,)), compiler="tpu"), ValueError, "'cpu' or 'cuda'"),
        (lambda: jv.dry_run(jnp.sum, put((8,)), hardware="z9000"), ValueError, "jv.Hardware"),
        (lambda: jv.dry_run(jnp.sum, put((8,)), out_specs="data"), TypeError, "P('data')"),
        (
            lambda: jv.dry_run(matmul, put((8,)), put((8,), mesh=mesh_of({"x": 2}))),
            ValueError,
            "a and b are on different meshes",
        ),
    ],
)
def test_bad_calls_name_the_fix(call, error, words):
    with pytest.raises(error) as caught:
        call()
    assert words in str(caught.value)


@pytest.mark.slow
def test_the_choice_of_compiler(monkeypatch):
    def compiler(hardware):
        return on_four(jv.dry_run, summed, hardware=hardware).compiler

    assert compiler("h100") == ("cuda" if xla.cuda_plugin() else "cpu")
    assert compiler("tpu-v5e") == compiler(None) == compiler("attached") == "cpu"
    monkeypatch.setattr(xla, "cuda_plugin", lambda: None)
    with pytest.raises(ModuleNotFoundError, match="cuda-compiler extra"):
        on_four(jv.dry_run, summed, compiler="cuda")


@needs_cuda
def test_what_cuda_cannot_compile_goes_to_the_cpu_with_the_reason():
    def step(x):
        return jax.scipy.linalg.schur(x[:, :1])[0]  # JAX has this for the CPU alone.

    run = on_four(jv.dry_run, step, hardware="h100")
    assert run.compiler == "cpu"
    assert "could not compile" in str(run)


@pytest.mark.slow
@needs_cuda
@pytest.mark.parametrize("start", ["jv.setup()", "jax.devices()"])
def test_the_cuda_compiler_works_however_jax_was_started(start):
    code = f"""
import sys, jax, jaxviz as jv
print("imported", file=sys.stderr, flush=True)
{start}
x = jax.ShapeDtypeStruct((16,), "float32")
plan = jv.Plan("16", {{"x": "data"}})
print(jv.dry_run(lambda x: x.sum(), x, plan=plan, hardware="h100").compiler)
"""
    output = output_of(python(code, JAX_PLATFORMS="")).partition("imported\n")[2]
    assert output.endswith("cuda\n")
    assert start != "jv.setup()" or not ("drivers" in output or "Traceback" in output)


@pytest.mark.slow
def test_the_compilation_cache_neither_hides_the_module_nor_fills_up(tmp_path):
    code = """
import jax, jaxviz as jv
x = jax.ShapeDtypeStruct((16,), "float32")
for _ in range(2):
    print(len(jv.dry_run(jax.numpy.sum, x, plan=jv.Plan("x=16", {"a": "x"})).collectives))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert output_of(python(code, **settings)).endswith("1\n1\n")
    assert not list(tmp_path.glob("*dry_run*"))
