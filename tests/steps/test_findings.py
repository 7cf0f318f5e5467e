"""Each finding of a dry run: at its line, and gone once its advice is pasted in."""

import ast
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import mesh_of, put, struct
from tests.steps.helpers import bf16, codes

DATA = jv.Plan("data=8", {"x": "data"})


def only(run, code):
    [finding] = [finding for finding in run.findings if finding.code == code]
    return finding


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_findings.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def advised_spec(finding):
    entries = re.search(r"\bP\(((?:[^()]|\([^()]*\))*)\)", finding.fix)[1]
    return P(*ast.literal_eval(f"[{entries}]"))


def device(mebibytes):
    return jv.Hardware("small", mebibytes * 2**20, memory_fraction=1)


def accumulating(split):
    def step(w, x):
        def add(total, part):
            return total + jax.grad(lambda w: jnp.tanh(part @ w).sum())(w), None

        return lax.scan(add, jnp.zeros_like(w), split(x))[0]

    return step


@pytest.mark.slow
def test_a_scan_over_the_sharded_dimension_repeats_work(dry_run):
    w, x = struct(4096, 512), struct(8192, 4096)
    run = dry_run(accumulating(lambda x: x.reshape(8, -1, 4096)), w, x, plan=DATA)
    assert codes(run) == [("repeated-work", "warning"), ("large-gather", "warning")]
    found = only(run, "repeated-work")
    assert "Along 'data'" in found.message
    assert f"8x at {line_of(accumulating, 'part @ w')}" in found.message
    assert f"scan at {line_of(accumulating, 'lax.scan')}" in found.message
    assert "x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1)" in found.fix
    step = accumulating(lambda x: x.reshape(-1, 8, *x.shape[1:]).swapaxes(0, 1))
    mended = dry_run(step, w, x, plan=DATA)
    assert not mended.findings
    assert run.flops == 8 * mended.flops


def test_a_gather_that_xla_hoists_out_of_a_loop_counts_once():
    step = accumulating(lambda x: x.reshape(8, -1, 64))
    w, x = put((64, 64)), put((64, 64), "data", mesh=mesh_of({"data": 8}))
    w = jax.device_put(w, NamedSharding(x.sharding.mesh, P()))
    entry = jax.jit(step).lower(w, x).compile().as_text().partition("ENTRY")[2]
    [gather] = jv.dry_run(step, w, x).collectives
    assert " all-gather(" in entry
    assert (gather.kind, gather.count) == ("all-gather", 1)


def test_an_axis_that_shards_nothing_repeats_work(dry_run):
    def step(weights, x):
        return jnp.tanh(x @ weights)

    arguments, plan = (struct(512, 256), struct(1024, 512)), DATA.replace(mesh="data=2, model=4")
    found = only(dry_run(step, *arguments, plan=plan), "repeated-work")
    assert "Along 'model', devices repeat each other's arithmetic 4x" in found.message
    assert not dry_run(
        step, *arguments, plan=plan.replace(rules={"x": advised_spec(found)})
    ).findings


@pytest.mark.slow
def test_a_replicated_activation_repeats_work(dry_run):
    def step(spec):
        def run(w, x):
            hidden = lax.with_sharding_constraint(jnp.sin(x), spec)
            return lax.with_sharding_constraint(hidden @ w, spec).sum()

        return dry_run(run, struct(512, 256), struct(1024, 512), plan=DATA)

    found = only(step(P()), "repeated-work")
    assert line_of(step, "hidden @ w") in found.fix
    assert not step(advised_spec(found)).findings


def test_an_operation_that_xla_cannot_partition_repeats_work():
    def convolved(w, x):
        return lax.conv_general_dilated(x, w, (2, 2), "VALID", feature_group_count=2)

    arguments = struct(64, 64, 3, 3), struct(8, 128, 33, 33)
    run = jv.dry_run(convolved, *arguments, plan=DATA, out_specs=P("data"))
    if not run.collectives:
        pytest.skip("This version of XLA partitions a grouped convolution.")
    spec = advised_spec(only(run, "repeated-work"))
    mapped = jax.shard_map(convolved, in_specs=(P(), spec), out_specs=spec)
    assert not jv.dry_run(lambda w, x: mapped(w, x), *arguments, plan=DATA).findings


def update(x, grads):
    return x - 0.1 * grads


def test_a_change_of_dtype_leaves_a_donation_unused(dry_run):
    options = {"plan": jv.Plan("data=8", {"*": "data"}), "donate_argnums": 0}
    arguments = bf16(4096, 4096), struct(4096, 4096)
    run = dry_run(update, *arguments, **options)
    assert codes(run) == [("donation-unused", "warning")]
    [found] = run.findings
    assert found.paths == ("x",)
    assert f"bfloat16, and its next value, made at {line_of(update, 'return')}" in found.message
    dtype = re.search(r"\.astype\('(\w+)'\)", found.fix)[1]
    assert not dry_run(lambda x, g: update(x, g).astype(dtype), *arguments, **options).findings


def test_a_change_of_dtype_is_found_in_a_result_of_another_structure():
    def step(state, grads):
        return state["w"] - grads, 1.0

    run = jv.dry_run(step, {"w": bf16(8)}, struct(8), plan=jv.Plan("2"), donate_argnums=0)
    assert "is float32" in only(run, "donation-unused").message


def test_donating_what_nothing_can_reuse_is_harmless():
    def step(w, x):
        return w - x.sum(0)

    arguments = struct(512), struct(4096, 512)
    run = jv.dry_run(step, *arguments, plan=DATA, donate_argnums=(0, 1))
    assert codes(run) == [("donation-unused", "note")]
    assert run.findings[0].paths == ("x",)


def train(params, x):
    grads = jax.grad(lambda p: jnp.tanh(x @ p["w"] + p["b"]).sum())(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


@pytest.mark.slow
def test_a_result_that_is_placed_unlike_its_argument_drifts(dry_run):
    params, x = {"w": put((16, 32), None, "model"), "b": put((32,))}, put((8, 16), "data")
    real = jax.jit(train)(params, x)["b"].sharding.spec
    run = dry_run(train, params, x, donate_argnums=0)
    if run.compiler == "cuda" and jax.__version_info__ < (0, 10):
        assert "Not checked: whether results are placed" in str(run)
        return
    found = only(run, "sharding-drifts")
    assert found.paths == ("params/b",)
    assert real == P("model")
    assert f"{line_of(train, 'tree.map')}" in found.message
    assert "comes back as P('model')" in found.message
    assert "P('model')" in only(run, "donation-unused").message
    assert "all-gather" not in {c.kind for c in run.collectives}
    out_specs = {"w": None, "b": advised_spec(found)}
    assert not dry_run(train, params, x, donate_argnums=0, out_specs=out_specs).findings
    placed = params | {"b": put((32,), "model")}
    assert not dry_run(train, placed, x, donate_argnums=0).findings


def test_a_result_that_is_returned_twice_counts_as_jax_counts_it():
    def step(x):
        new = x - 1
        return new, {"best": new}

    x = struct(1024, 1024)
    real = jax.jit(step, donate_argnums=0).lower(x).compile().memory_analysis()
    run = jv.dry_run(step, x, plan=jv.Plan("data=8"), donate_argnums=0)
    assert run.output_bytes == real.output_size_in_bytes - real.alias_size_in_bytes


def fit(w, x):
    return jnp.tanh(x @ w).sum()


@pytest.mark.slow
def test_a_closed_over_array_is_counted_and_named(dry_run):
    table = np.random.default_rng(0).random((512, 2048), dtype="float32")
    options = {"hardware": device(2)}
    run = dry_run(lambda w: fit(w, table), struct(2048), plan=jv.Plan("data=8"), **options)
    assert run.constant_bytes == table.nbytes < run.total_bytes
    assert f"f32[512,2048], used at {line_of(fit, 'return')}" in only(run, "large-constant").message
    assert "as an argument" in only(run, "over-memory").fix
    assert not dry_run(fit, struct(2048), table, plan=DATA, **options).findings


def test_a_mask_beside_a_large_model_is_harmless():
    mask = np.tri(1024, dtype="float32")
    run = jv.dry_run(lambda x: x * mask, struct(64, 1024, 1024), plan=DATA, hardware="tpu-v5e")
    assert codes(run) == [("large-constant", "note")]


def spectrum(x):
    return jnp.fft.fft(x, n=4096, axis=1)


@pytest.mark.parametrize(("rows", "model"), [(1000, 8), (16000, 2**31)])
def test_a_gather_is_judged_by_itself(dry_run, rows, model):
    def step(f):
        options = {"plan": jv.Plan("rows=4", {"x": "rows"}), "hardware": "h100"}
        arguments = bf16(model), struct(rows, 1000)
        return dry_run(lambda w, x: f(x), *arguments, out_specs=P("rows"), **options)

    run = step(spectrum)
    if jax.__version_info__ >= (0, 11) and not run.collectives:
        pytest.skip("This version of XLA partitions an FFT.")
    assert codes(run) == [("large-gather", "warning")]
    [found] = run.findings
    assert line_of(spectrum, "fft") in found.message
    assert "shard_map" in found.fix
    spec = advised_spec(found)
    assert not step(jax.shard_map(spectrum, in_specs=spec, out_specs=spec)).findings


@pytest.mark.slow
def test_a_gather_for_a_result_is_found(dry_run):
    def step(**options):
        return dry_run(lambda x: x * 2, bf16(8192, 8192), plan=DATA, **options)

    [found] = step(out_specs=P()).findings
    assert (found.code, found.severity, found.paths) == ("large-gather", "warning", ("x",))
    assert codes(step(out_specs=P(), hardware="h100")) == [("large-gather", "note")]
    assert not step(out_specs=advised_spec(found)).findings


@pytest.mark.slow
def test_gathering_the_batch_in_place_of_a_weight_is_found(dry_run):
    def step(spec):
        def run(weights, x):
            return lax.with_sharding_constraint(jnp.sin(x) @ weights, spec)

        plan = DATA.replace(rules={"x": "data", "weights": P(None, "data")})
        return dry_run(run, struct(1024, 16384), struct(2**17, 1024), plan=plan)

    assert not step(advised_spec(only(step(P(None, "data")), "large-gather"))).findings


@pytest.mark.slow
def test_gathering_every_layer_at_once_is_found_and_one_layer_is_not(dry_run):
    def step(weights, x):
        def layer(x, w):
            return lax.with_sharding_constraint(x @ w, P("data")), None

        return lax.scan(layer, x, weights)[0]

    def run(spec):
        plan = DATA.replace(rules={"x": "data", "weights": spec})
        return dry_run(step, bf16(8, 8192, 8192), bf16(2**17, 8192), plan=plan)

    found = only(run(P("data")), "large-gather")
    assert found.paths == ("weights",)
    assert "another dimension than the first" in found.fix
    assert not run(P(None, "data")).findings


@pytest.mark.slow
def test_a_gather_that_the_user_wrote_or_that_zero_needs_is_no_finding(dry_run):
    def gathered(x):
        return jnp.sort(lax.all_gather(x, "data", tiled=True), axis=0)[:8]

    mapped = jax.shard_map(gathered, in_specs=P("data"), out_specs=P("data"))
    assert not dry_run(lambda x: mapped(x), struct(8192, 8192), plan=DATA).findings

    def zero_1(w, mu):
        return w - 0.1 * jnp.sqrt(mu), mu * 0.9

    plan, w = jv.Plan("data=8", {"mu": "data"}), struct(8192, 8192)
    run = dry_run(zero_1, w, w, plan=plan, donate_argnums=(0, 1))
    assert run.collectives
    assert not run.findings


@pytest.mark.slow
def test_over_memory_names_the_random_bits_of_an_initialisation(dry_run):
    def init(key):
        return jax.random.normal(key, (8192, 8192))

    def run(is_partitionable):
        with jax.threefry_partitionable(is_partitionable):
            options = {"plan": jv.Plan("data=8"), "out_specs": P("data"), "hardware": device(200)}
            return dry_run(init, struct(2, dtype="uint32"), **options)

    found = only(run(False), "over-memory")
    assert f"of temporaries at {line_of(init, 'normal')}" in found.message
    assert "jax.config.update('jax_threefry_partitionable', True)" in found.fix
    assert not run(True).findings


@pytest.mark.slow
def test_over_memory_names_what_a_scan_saves(dry_run):
    def layer(x, w):
        hidden = jnp.tanh(x @ w)
        return x + jnp.sin(hidden) @ w.T, None

    def run(layer):
        def step(w, x):
            return jax.grad(lambda w: lax.scan(layer, x, w)[0].sum())(w)

        arguments = struct(16, 64, 1024), struct(8 * 4096, 64)
        return dry_run(step, *arguments, plan=DATA, hardware=device(256))

    found = only(run(layer), "over-memory")
    assert f"saved for the backward pass at {line_of(layer, 'tanh')}" in found.message
    assert "f32[16,4096,1024]" in found.message
    assert "in jax.checkpoint" in found.fix
    assert not run(jax.checkpoint(layer)).findings


@pytest.mark.slow
def test_over_memory_names_a_replicated_temporary(dry_run):
    def run(spec):
        def step(v):
            table = lax.with_sharding_constraint(jnp.sin(v[:, None] * v), spec)
            return lax.optimization_barrier(jnp.sort(table, axis=1))[:, 5].sum()

        return dry_run(step, struct(8192), plan=jv.Plan("data=8"), hardware=device(200))

    assert not run(advised_spec(only(run(P()), "over-memory"))).findings


@pytest.mark.slow
def test_over_memory_knows_when_donation_helps_and_when_it_cannot(dry_run):
    def fix(fn, mebibytes, **options):
        run = dry_run(fn, struct(2**15, 2**13), plan=DATA, hardware=device(mebibytes), **options)
        assert run.fits == run.ok
        return "".join(finding.fix for finding in run.findings if finding.code == "over-memory")

    assert "more devices" in fix(lambda x: x + 1, 100)
    assert "donate_argnums" in fix(lambda x: x + 1, 200)
    assert not fix(lambda x: x + 1, 200, donate_argnums=0)
    assert "donate_argnums" not in fix(lambda x: (x + 1).astype("bfloat16"), 180)
    assert "donation-unused" in fix(lambda x: (x + 1).astype("bfloat16"), 180, donate_argnums=0)


def test_only_the_cuda_compilers_temporaries_make_an_error(dry_run):
    def step(x):
        return lax.optimization_barrier(jnp.sin(x)).max(1)

    run = dry_run(step, struct(2**15, 2**13), plan=DATA, hardware=device(200))
    assert codes(run) == [("over-memory", "error" if run.compiler == "cuda" else "warning")]
