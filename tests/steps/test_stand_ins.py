"""Kernels that need hardware get a result, with a note on what stood in."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import struct
from tests.steps.helpers import bf16, codes, needs_cuda, seen

PLAN = jv.Plan("data=8", {"x": "data"})


def stand_ins(run):
    return " ".join(finding.message for finding in run.findings if finding.code == "stand-in")


def per_device(fn, *others):
    specs = {"in_specs": (P("data"), *others), "out_specs": P("data")}
    return jax.shard_map(fn, **specs, check_vma=False)


@pytest.mark.slow
def test_cudnn_attention_holds_no_scores_and_is_split_by_batch_and_head(dry_run):
    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")

    def step(q, k, v):
        output, backward = jax.vjp(attend, q, k, v)
        return backward(output)

    plan = jv.Plan("data=4, model=2", {"*": P("data", None, "model")})
    q, kv = bf16(4, 8192, 16, 64), bf16(4, 8192, 4, 64)
    run = dry_run(step, q, kv, kv, plan=plan)
    scores = 8 * 8192 * 8192 * 2
    assert run.temp_bytes < scores / 10
    assert run.output_bytes == pytest.approx(run.argument_bytes, abs=100)
    assert not run.collectives
    assert "cuDNN" in stand_ins(run)
    with pytest.raises((RuntimeError, SystemError)):  # Outside a dry run, JAX asks for cuDNN again.
        jax.eval_shape(attend, q, kv, kv)


def test_a_pallas_tpu_kernel_is_an_opaque_call():
    kernel = per_device(lambda x: flash_attention(x, x, x))
    run = jv.dry_run(lambda x: kernel(x), bf16(8, 4, 1024, 128), plan=PLAN, hardware="tpu-v5p")
    assert run.argument_bytes == run.output_bytes == 2**20
    assert run.temp_bytes < 2**20
    assert "flash_attention" in stand_ins(run)
    assert run.ok


def test_a_lowered_for_a_tpu_has_its_kernels_stood_in_for():
    mesh = AbstractMesh((8,), ("data",))
    x = struct(8, 4, 1024, 128, dtype="bfloat16", sharding=NamedSharding(mesh, P("data")))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(per_device(lambda x: flash_attention(x, x, x))).trace(x)
        lowered = traced.lower(lowering_platforms=("tpu",))
    run = jv.dry_run(lowered, hardware="tpu-v5p")
    assert run.output_bytes == 2**20
    assert "tpu_custom_call" in stand_ins(run)


def test_custom_partitioning_is_asked_how_to_split_its_operation(dry_run):
    @custom_partitioning
    def row_sums(x):
        return x.sum(1)

    def partition(mesh, arguments, result):
        return mesh, lambda x: x.sum(1), result.sharding, (arguments[0].sharding,)

    row_sums.def_partition(partition=partition, sharding_rule="i j -> i")
    run = dry_run(lambda x: row_sums(x), bf16(64, 8), plan=jv.Plan("data=16", {"x": "data"}))
    assert (run.output_bytes, seen(run)) == (8, [])
    assert {value.dtype for value in run.values} == {"bfloat16"}


def test_ragged_dot_is_not_expanded_for_each_group_on_a_tpu():
    product = per_device(lax.ragged_dot, P(), P())
    given = bf16(8 * 4096, 256), bf16(64, 256, 128), struct(64, dtype="int32")
    run = jv.dry_run(lambda x, w, n: product(x, w, n), *given, plan=PLAN, hardware="tpu-v5p")
    assert run.flops == 2 * 4096 * 256 * 128
    assert run.temp_bytes < 64 * 4096 * 256 * 2 / 4
    assert "ragged_dot" in stand_ins(run)


def test_ragged_all_to_all_gets_a_result_that_says_what_it_lacks(dry_run):
    def exchange(x, n):
        return lax.ragged_all_to_all(x, jnp.zeros_like(x), n, n, n, n, axis_name="data")

    given = bf16(8 * 64, 128), struct(8, dtype="int32")
    run = dry_run(lambda x, n: per_device(exchange, P())(x, n), *given, plan=PLAN)
    assert run.output_bytes == 64 * 128 * 2
    assert run.traffic_bytes is None or "ragged-all-to-all" in [kind for kind, *_ in seen(run)]


def test_a_foreign_function_that_is_not_registered_is_an_opaque_call(dry_run):
    call = per_device(lambda x: jax.ffi.ffi_call("my_kernel", struct(*x.shape))(x))
    run = dry_run(lambda x: call(x), struct(8, 256), plan=PLAN)
    assert run.output_bytes == 1024
    assert "'my_kernel'" in stand_ins(run)


def offloading(w, x):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def layer(x, w):
        return jnp.tanh(checkpoint_name(x @ w, "hidden")) @ w.T, None

    return jax.grad(lambda w: lax.scan(jax.checkpoint(layer, policy=policy), x, w)[0].sum())(w)


OFFLOADED = bf16(32, 512, 8192), bf16(8 * 65536, 512)  # 32 GiB a device goes to the host.


def test_with_host_offload_the_cpu_compiler_leaves_the_fit_unknown():
    run = jv.dry_run(offloading, *OFFLOADED, plan=PLAN, hardware="tpu-v5e")
    assert run.fits is None
    assert "host memory" in str(run)
    assert "not fit" not in f"{run} {run.figure().layout.annotations}"
    assert ("over-memory", "error") not in codes(run)


@pytest.mark.slow
@needs_cuda
def test_the_cuda_compiler_leaves_offloaded_values_out():
    run = jv.dry_run(offloading, *OFFLOADED, plan=PLAN, hardware="h100")
    assert run.fits
    assert run.temp_bytes < 8 * 2**30
