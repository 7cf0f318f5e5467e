"""From a Hugging Face config.json to a `Config`. An absent field has `transformers`' default."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from jaxviz import limits
from jaxviz.models import stacks
from jaxviz.models.config import Config, Rope
from jaxviz.models.fields import Fields, Positive, Size

# Each model_type, and its class that predicts the next token.
_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_KV_HEADS = {"mistral": 8, "mixtral": 8, "qwen2": 32, "qwen3": 32, "qwen3_moe": 4}
_ACTIVATIONS = ("silu", "relu", "gelu", "gelu_new")
_ALSO_CALLED = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
# Settings of training that the step goes without, and says so.
_LEFT_OUT = {
    "attention_dropout": "dropout",
    "attn_pdrop": "dropout",
    "embd_pdrop": "dropout",
    "resid_pdrop": "dropout",
    "router_jitter_noise": "the router's jitter",
    "output_router_logits": "the router's balancing loss",
}
_Layers = Annotated[int, msgspec.Meta(ge=1, le=1000)]
_MOST_STACKS = 32


def family_of(given: Mapping[str, Any]) -> str:
    fields = Fields(given)
    classes = fields.get("architectures", list[str], [])
    family = fields.get("model_type", str, "").strip().lower()
    if not family and classes:
        family = next((f for f, name in _FAMILIES.items() if name == classes[0]), classes[0])
    if family not in _FAMILIES:
        cause = f"The architecture {family!r} is unknown" if family else "There is no model_type"
        raise ValueError(
            f"{cause}. The known ones are {', '.join(_FAMILIES)}. For any other, write its step "
            "and pass it to jv.Step."
        )
    if others := [name for name in classes if name.lower() != _FAMILIES[family].lower()]:
        raise ValueError(
            f"The architecture {others[0]!r} is unknown: of {family}, only {_FAMILIES[family]} is "
            "implemented. To plan for that, pass the config as a dict without 'architectures'."
        )
    return family


def read(given: Mapping[str, Any]) -> Config:
    family = family_of(given)
    fields = Fields({k: v for k, v in given.items() if k not in ("architectures", "model_type")})
    config = _gpt2(fields) if family == "gpt2" else _llama_like(fields, family)
    if family in ("mixtral", "qwen3_moe"):
        config = _with_experts(config, fields, family)
    fix = "Give the layers a pattern that repeats."
    number = sum(len(run.stacks) for run in stacks.runs(config))
    limits.require(number, _MOST_STACKS, "stacks of unlike layers", fix)
    left_out = [what for name, what in _LEFT_OUT.items() if fields.get(name, float | bool, 0)]
    return replace(config, left_out=(*dict.fromkeys(left_out), *fields.unknown(family)))


def _gpt2(fields: Fields) -> Config:
    def size(name: str, llama_name: str, kind: Any = Size) -> int:
        return fields.get(llama_name if llama_name in fields and name not in fields else name, kind)

    width, heads = size("n_embd", "hidden_size"), size("n_head", "num_attention_heads")
    _require_multiple(width, "n_embd", heads, "n_head")
    return Config(
        width=width,
        mlp=fields.get("n_inner", Size, 4 * width),
        layers=size("n_layer", "num_hidden_layers", _Layers),
        heads=heads,
        kv_heads=heads,
        vocabulary=fields.get("vocab_size", Size),
        positions=fields.get(
            "n_positions", Size, fields.get("max_position_embeddings", Size, 1024)
        ),
        activation=_activation(fields, "activation_function", "gelu_new"),
        epsilon=fields.get("layer_norm_epsilon", Positive, 1e-5),
        biases=("qkv", "o", "mlp"),
        is_tied=fields.get("tie_word_embeddings", bool, True),
    )


def _llama_like(fields: Fields, family: str) -> Config:
    width, heads = fields.get("hidden_size", Size), fields.get("num_attention_heads", Size)
    layers = fields.get("num_hidden_layers", _Layers)
    usual = heads if "num_key_value_heads" in fields else _KV_HEADS.get(family, heads)
    kv_heads = fields.get("num_key_value_heads", Size, usual)
    _require_multiple(heads, "num_attention_heads", kv_heads, "num_key_value_heads")
    head = fields.get("head_dim", Size, 128 if family == "qwen3" else 0)
    if not head:
        _require_multiple(width, "hidden_size", heads, "num_attention_heads")
        head = width // heads
    if head % 2:
        raise ValueError(f"Rotary positions need an even head_dim, and this config's is {head}.")
    return Config(
        width=width,
        mlp=fields.get("intermediate_size", Size),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        vocabulary=fields.get("vocab_size", Size),
        head=head,
        rope=_rope(fields, family),
        activation=_activation(fields, "hidden_act", "silu"),
        epsilon=fields.get("rms_norm_eps", Positive, 1e-5 if family == "mixtral" else 1e-6),
        biases=_biases(fields, family),
        is_tied=fields.get("tie_word_embeddings", bool, False),
        has_qk_norm=family in ("qwen3", "qwen3_moe"),
        windows=_windows(fields, family, layers),
    )


def _with_experts(config: Config, fields: Fields, family: str) -> Config:
    usual, other = "num_local_experts", "num_experts"
    if family == "qwen3_moe":
        usual, other = other, usual
    experts = fields.get(other if other in fields and usual not in fields else usual, Size)
    chosen = fields.get("num_experts_per_tok", Size, 2 if family == "mixtral" else 8)
    if chosen > experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, but there are only {experts} experts.")
    config = replace(config, experts=experts, chosen_experts=chosen, expert_mlp=config.mlp)
    if family == "mixtral":
        return config
    dense = fields.get("mlp_only_layers", list[int], [])
    every = fields.get("decoder_sparse_step", Size, 1)
    return replace(
        config,
        expert_mlp=fields.get("moe_intermediate_size", Size),
        dense_layers=tuple(n for n in range(config.layers) if n in dense or (n + 1) % every),
        normalizes_routing=fields.get("norm_topk_prob", bool, False),
    )


def _biases(fields: Fields, family: str) -> tuple[str, ...]:
    if family == "qwen2":
        return ("qkv",)
    biases: tuple[str, ...] = ()
    if family in ("llama", "qwen3", "qwen3_moe") and fields.get("attention_bias", bool, False):
        biases += ("qkv", "o")
    if family == "llama" and fields.get("mlp_bias", bool, False):
        biases += ("mlp",)
    return biases


def _windows(fields: Fields, family: str, layers: int) -> tuple[int, ...]:
    if family == "llama":
        return ()
    usual = 0 if family == "mixtral" or "sliding_window" in fields else 4096
    window = fields.get("sliding_window", Size, usual)
    slides = [True] * layers
    if family.startswith("qwen"):
        first = fields.get("max_window_layers", int, 28)
        if not fields.get("use_sliding_window", bool, False):
            window = 0
        if family != "qwen3_moe":
            slides = [layer >= first for layer in range(layers)]
    kinds = fields.get("layer_types", list[Literal["full_attention", "sliding_attention"]], None)
    if kinds is not None:
        if len(kinds) != layers:
            raise ValueError(f"layer_types lists {len(kinds)} layers, but there are {layers}.")
        slides = [kind == "sliding_attention" for kind in kinds]
    return tuple(window if does else 0 for does in slides) if window else ()


def _rope(fields: Fields, family: str) -> Rope:
    """`transformers` 5 writes rope_parameters, where 4 wrote rope_theta and rope_scaling."""
    newer, older = (fields.get(name, dict, {}) for name in ("rope_parameters", "rope_scaling"))
    own = Fields(older or newer, "rope_scaling." if older else "rope_parameters.")
    theta = fields.get("rope_theta", Positive, 1e6 if family == "mixtral" else 1e4)
    scaling = own.get("rope_type", str, own.get("type", str, "default"))
    if scaling not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(
            f"The rope_scaling {scaling!r} is not implemented; linear, llama3 and yarn are. It "
            "changes no cost, so you can plan with a dict of the config that lacks it."
        )
    rope = Rope(own.get("rope_theta", Positive, theta), scaling)
    if scaling != "default":
        rope = replace(rope, factor=own.get("factor", Positive))
    if scaling in ("llama3", "yarn"):
        names = ("low_freq_factor", "high_freq_factor")
        if scaling == "yarn":
            names = ("beta_slow", "beta_fast")
        longest = fields.get("max_position_embeddings", Size, 32768)
        rope = replace(
            rope,
            trained_length=own.get("original_max_position_embeddings", Size, longest),
            few_turns=own.get(names[0], Positive, 1.0),
            many_turns=own.get(names[1], Positive, 32.0 if scaling == "yarn" else 4.0),
        )
    if strays := own.unknown(family):
        raise ValueError(f"The config has {strays[0]}, which is not implemented. Remove it.")
    return rope


def _activation(fields: Fields, name: str, default: str) -> str:
    given = fields.get(name, str, default).strip().lower()
    if given not in (*_ACTIVATIONS, *_ALSO_CALLED):
        choices = ", ".join(_ACTIVATIONS)
        raise ValueError(f"{fields.quote(name)} is not implemented. Choose from {choices}.")
    return _ALSO_CALLED.get(given, given)


def _require_multiple(whole: int, name: str, part: int, part_name: str) -> None:
    if whole % part:
        raise ValueError(f"The config's {name}, {whole}, is no multiple of {part_name}, {part}.")
