"""Steps that are sharded as the textbooks say, at real sizes, have no finding."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import struct

LAYERS, WIDTH, HIDDEN, HEADS, WORDS, EXPERTS, LENGTH = 4, 4096, 14336, 32, 32768, 8, 1024
RULES = {
    "batch": P("data"),
    "embedding": P("model", "data"),
    "layers/qkv": P(None, "data", None, "model"),
    "layers/out": P(None, "model", None, "data"),
    "layers/up": P(None, "data", "model"),
    "layers/down": P(None, "model", "data"),
}
EXPERT_RULES = {
    "layers/up": P(None, "model", "data"),
    "layers/down": P(None, "model", None, "data"),
}


def dense(x, w):
    return jax.nn.gelu(x @ w["up"]) @ w["down"]


def experts(x, w):
    """Each sequence sends a fixed number of tokens to each expert, as in GShard."""
    gates = jax.nn.softmax(x @ w["router"])
    chosen = jax.nn.one_hot(gates.argmax(-1), EXPERTS, dtype=x.dtype)
    slots = (jnp.cumsum(chosen, 1) * chosen).astype(int) - 1
    dispatch = jax.nn.one_hot(slots, 2 * LENGTH // EXPERTS, dtype=x.dtype)
    sent = lax.with_sharding_constraint(
        jnp.einsum("btd,btec->becd", x, dispatch), P("data", "model")
    )
    hidden = jax.nn.gelu(jnp.einsum("becd,edf->becf", sent, w["up"]))
    done = jnp.einsum("becf,efd->becd", hidden, w["down"])
    return jnp.einsum("becd,btec,bte->btd", done, dispatch, gates)


def training(mlp=dense, wrap=lambda f: f, microbatches=1, between=None):
    def pin(x):
        return lax.with_sharding_constraint(x, P("data", between))

    def layer(x, w):
        q, k, v = jnp.einsum("btd,dnhk->nbthk", jax.nn.standardize(x), w["qkv"])
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = pin(x + jnp.einsum("bthk,hkd->btd", attended, w["out"]))
        return pin(x + mlp(jax.nn.standardize(x), w)), None

    def loss(params, tokens):
        params = jax.tree.map(lambda x: x.astype("bfloat16"), params)
        x = lax.scan(wrap(layer), pin(params["embedding"][tokens]), params["layers"])[0]
        logits = (x @ params["embedding"].T).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    def step(params, batch):
        def add(total, tokens):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, tokens)), None

        parts = batch.reshape(-1, microbatches, LENGTH).swapaxes(0, 1)
        grads = lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)[0]
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    stack = (LAYERS, EXPERTS) if mlp is experts else (LAYERS,)
    layers = {
        "qkv": struct(LAYERS, WIDTH, 3, HEADS, 128),
        "out": struct(LAYERS, HEADS, 128, WIDTH),
        "router": struct(LAYERS, WIDTH, EXPERTS),
        "up": struct(*stack, WIDTH, HIDDEN),
        "down": struct(*stack, HIDDEN, WIDTH),
    }
    params = {"embedding": struct(WORDS, WIDTH), "layers": layers}
    return jv.Step(step, params, struct(64, LENGTH, dtype="int32"), donate_argnums=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("data=8, model=1", {"microbatches": 4}),
        ("data=4, model=8", {"wrap": jax.checkpoint, "between": "model"}),
        ("data=4, model=4", {"mlp": experts}),
    ],
    ids=["fsdp with accumulation", "tensor and sequence parallel with remat", "experts"],
)
def test_a_healthy_step_has_no_finding(dry_run, mesh, options):
    rules = RULES | EXPERT_RULES if "mlp" in options else RULES
    run = dry_run(training(**options), plan=jv.Plan(mesh, rules), hardware="h100")
    assert "\n\n".join(map(str, run.findings)) == ""
    assert run.step_seconds > run.seconds / 2 > 0
    assert all(change.before == change.after > 0 for change in run.compare(run).changes.values())
    assert sum(buffer.bytes for buffer in run.peak) == run.total_bytes
    assert any(c.kind == "all-gather" and c.bytes > 2**23 for c in run.collectives)
