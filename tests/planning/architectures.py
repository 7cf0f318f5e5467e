"""Weights under the names and in the layouts of well-known code bases.

Each path has the meaning of its dimensions. Megatron splits the upper-case one; `x` counts experts.
"""

from tests.helpers import struct

# Width, query heads, key heads, head size, flat queries, flat keys, hidden units, and so on.
SIZES = {"d": 512, "h": 16, "g": 8, "k": 64, "q": 1024, "j": 256, "f": 1536, "v": 4096}
SIZES |= {"x": 4, "e": 128, "u": 256, "l": 16, "r": 192, "p": 2048, "1": 1, "2": 2, "3": 3}


def under(prefix, weights, suffix=""):
    return {f"{prefix}{name}{suffix}": letters for name, letters in weights.items()}


def stacked(weights, axis=0):
    return {path: f"{letters[:axis]}l{letters[axis:]}" for path, letters in weights.items()}


def nameless(layouts):
    return {f"blocks/{number}": letters for number, letters in enumerate(layouts.split())}


FLAX_ATTENTION = {"query": "dHk", "key": "dGk", "value": "dGk", "out": "Hkd"}
FLAX = {
    **under("block/MultiHeadDotProductAttention_0/", FLAX_ATTENTION, "/kernel"),
    "block/MultiHeadDotProductAttention_0/query/bias": "hk",
    "block/Dense_0/kernel": "dF",
    "block/Dense_1/kernel": "Fd",
    "block/LayerNorm_0/scale": "d",
}
FLAT = under(
    "layers/",
    {"attn/q_proj": "dQ", "attn/k_proj": "dJ", "attn/o_proj": "Qd", "up": "dF", "down": "Fd"},
    "/kernel",
)
GEMMA = {
    "layer_0/attn/q_einsum/w": "Hdk",
    "layer_0/attn/kv_einsum/w": "2Gdk",
    "layer_0/attn/attn_vec_einsum/w": "Hkd",
    "layer_0/mlp/gating_einsum": "2dF",
    "layer_0/mlp/linear": "Fd",
    "layer_0/pre_ffw_norm/scale": "d",
}
GEMMA_EXPERTS = {
    "layer_0/attn/qkv_einsum/w": "3Hdk",
    "layer_0/attn/attn_vec_einsum/w": "Hkd",
    "layer_0/mlp/router_logits/w": "dx",
    "layer_0/mlp/gating_einsum/w": "x2Ed",
    "layer_0/mlp/linear/w": "xEd",
}
MAXTEXT = {
    **under("decoder/layers/self_attention/", FLAX_ATTENTION, "/kernel"),
    **under("decoder/layers/mlp/", {"wi_0": "dF", "wi_1": "dF", "wo": "Fd"}, "/kernel"),
    "decoder/layers/pre_self_attention_layer_norm/scale": "d",
}
MAXTEXT_EXPERTS = {
    **under("layers/self_attention/", {"wq_a": "dr", "wq_b": "rHk", "out": "Hkd"}, "/kernel"),
    **under("layers/MoeBlock_0/", {"gate/kernel": "dx", "wi_0": "xdE", "wo": "xEd"}),
    **under("layers/shared_experts/", {"wi": "d2E", "wo": "Ed"}, "/kernel"),
}
QWEN = under(
    "layers/0/",
    {"attn/q": "dHk", "attn/k": "dGk", "attn/v": "dGk", "attn/o": "Hkd", "attn/q_gamma": "k"}
    | {"ffw/w_router": "dx", "ffw/we_gate": "xdE", "ffw/we_up": "xdE", "ffw/we_down": "xEd"},
)
HUB_ATTENTION = under(
    "model.layers.0.self_attn.", {"q_proj": "Qd", "k_proj": "Jd", "o_proj": "dQ"}, ".weight"
)

ARCHITECTURES = {
    "flax": FLAX | {"Embed_0/embedding": "Vd", "pos_embed/embedding": "pd"},
    "flax, scanned": stacked(FLAX),
    "flat": FLAT,
    "flat, scanned": stacked(FLAT) | {"embed": "Vd", "lm_head": "dV"},
    "one dict": stacked({"wq": "dHk", "wkv": "2dGk", "wo": "Hkd", "w1": "dE", "w2": "Ed"}),
    "heads first": {"W_Q": "Hdk", "W_K": "Hdk", "W_V": "Hdk", "W_O": "Hkd"},
    "fused": {"a/qkv/kernel": "d3Hk", "a/out/kernel": "Hkd", "b/qkv": "d3Q", "b/proj": "Qd"},
    "gemma": GEMMA | {"embedder/input_embedding": "Vd"},
    "gemma, transposed": GEMMA | {"layer_0/mlp/gating_einsum": "2Fd"},
    "gemma, scanned": stacked(GEMMA),
    "gemma, experts": GEMMA_EXPERTS,
    "maxtext": MAXTEXT,
    "maxtext, scanned": stacked(MAXTEXT, 1)
    | {"token_embedder/embedding": "Vd", "decoder/logits_dense/kernel": "dV"},
    "maxtext, experts": MAXTEXT_EXPERTS,
    "maxtext, scanned experts": stacked(MAXTEXT_EXPERTS, 1),
    "qwen": QWEN,
    "qwen, scanned": stacked(QWEN),
    "experts alone": {"we_gate": "xdE", "we_down": "xEd"},
    "unnamed experts": under("block/attn/", FLAX_ATTENTION) | {"block/mlp/up": "xdF"},
    "no names": nameless("dQ dJ dJ Qd dF Fd"),
    "no names, scanned": stacked(nameless("dQ dJ dJ Qd dF Fd")),
    "no names, heads": nameless("dHk dGk dGk Hkd dF Fd"),
    "no names, experts": nameless("dHk dGk Hkd dx xdE xEd"),
    "no names, scanned experts": stacked(nameless("dHk dGk Hkd dx xdE xEd")),
    "hub": HUB_ATTENTION | {"model.embed_tokens.weight": "Vd", "lm_head.weight": "Vd"},
    "hub, each expert": HUB_ATTENTION
    | under(
        "model.layers.0.block_sparse_moe.",
        {"gate": "xd", "experts.0.w1": "Ed", "experts.0.w2": "dE", "experts.0.w3": "Ed"},
        ".weight",
    ),
    "hub, fused experts": HUB_ATTENTION
    | under(
        "model.layers.0.mlp.",
        {"gate.weight": "xd", "experts.gate_up_proj": "xUd", "experts.down_proj": "xdE"},
    ),
    "hub, gpt-oss": under(
        "model.layers.0.mlp.",
        {"router.weight": "xd", "experts.gate_up_proj": "xdU", "experts.down_proj": "xEd"},
    ),
    "hub, t5": under(
        "encoder.block.0.layer.",
        {"0.SelfAttention.q": "Jd", "0.SelfAttention.o": "dJ"}
        | {"1.DenseReluDense.wi_0": "Fd", "1.DenseReluDense.wo": "dF"},
        ".weight",
    ),
    "equinox, stacked": stacked(
        under("blocks/attn/", {"query_proj": "Qd", "output_proj": "dQ"}, "/weight")
    ),
}


def tree_of(weights, **sizes):
    lengths = SIZES | sizes
    return {path: struct(*map(lengths.get, letters.lower())) for path, letters in weights.items()}


def megatron(weights):
    """The hand-written spec of each path, for the axes `model` and `expert`."""

    def entry(letter, letters):
        is_router = len(letters.replace("l", "")) == 2
        if letter == "x" and not is_router:
            return "expert"
        return "model" if letter.isupper() else None

    return {path: tuple(entry(x, letters) for x in letters) for path, letters in weights.items()}
