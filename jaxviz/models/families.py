"""Finding a model: `jv.example` by name, and a `Config` by name, hub id or config.json.

A field that a config.json lacks gets the default that `transformers` gives it in that family.
"""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from jaxviz import limits
from jaxviz.checkpoints.hugging_face import download_config
from jaxviz.checkpoints.locate import HUB, is_model_id
from jaxviz.models.config import CONFIGS, Config, Rope, layer_runs, matching_name
from jaxviz.placement.documents import without_repeats
from jaxviz.text import closest

REAL_EXAMPLES = ("transformer", "mlp", "cnn", "transformer-moe")  # The others hold only shapes.
EXAMPLES = tuple(dict.fromkeys([*REAL_EXAMPLES, *CONFIGS]))

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**24)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_REQUIRED: Any = object()

# These concern tokenizers, generation, other heads, first values or the choice of a kernel.
_HARMLESS = re.compile(
    r"_.*|.*_(token_id|version|penalty)|summary_.*|id2label|label2id|task_specific_params"
    r"|(torch_)?dtype|use_cache|initializer_range|pretraining_tp|max_position_embeddings|n_ctx"
    r"|(max|min)_length|num_(beams|beam_groups|return_sequences)|temperature|(top|typical)_[kp]"
    r"|do_sample|return_dict|output_(attentions|hidden_states|past)|tokenizer_class|is_decoder"
    r"|attn_implementation|use_flash_attn.*|reorder_and_upcast_attn|gradient_checkpointing"
    r"|router_aux_loss_coef|is_llama_config|transformers\.js_config"
)
_ABOUT_THE_MODEL = re.compile(
    "act|alibi|att(n|ention)|auto_map|bias|clip|config|dim|emb|encoder|expert|gate|head|hidden"
    "|layer|logit|lora|mlp|moe|multiplier|norm|position|qk|quant|rank|residual|rope|rotary|rout"
    "|scal|size|spars|window"
)
# Other fields change nothing when they are false, zero or empty.
_ASSUMED = {
    "scale_attn_weights": True,
    "is_causal": True,
    "truncate": True,
    "partial_rotary_factor": 1,
    "position_embedding_type": "rope",
}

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
_MOST_STACKS = 32  # Each is traced and compiled on its own.
_LARGEST_FILE = 2**20  # A larger file is no config.json.
_HUB_PAGE = "https://huggingface.co/"


def example(name: str, *, optimizer: bool = True) -> Any:
    """Build an example training state to explore. It needs flax and optax.

    Args:
        name: "transformer", "transformer-moe", "mlp" and "cnn" hold real arrays. Published
            models, such as "gpt-2", "llama-3-70b" and "mixtral-8x7b", hold only shapes, and take
            no memory. Their weights and moments have the published dtype, mostly bfloat16: half
            the size of the float32 state that `jv.training_step` trains with.
        optimizer: Whether to add an Adam optimizer.

    Returns:
        `{"model": ..., "opt": ...}`, an nnx model with its optimizer; or else the model alone.

    Example:
        >>> jv.inspect(jv.example("mlp"))["model/output/kernel"].shape
        (256, 10)
    """
    known = matching_name(name, EXAMPLES)
    if known is None:
        raise ValueError(f"There is no example {name!r}. Choose from {', '.join(EXAMPLES)}.")
    with needing_flax():
        import optax
        from flax import nnx
    from jaxviz.models import networks

    def adam(model: nnx.Module) -> nnx.Optimizer:
        return nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    model: nnx.Module
    if known in ("mlp", "cnn"):
        model = (networks.MLP if known == "mlp" else networks.CNN)(nnx.Rngs(0))
    elif known in REAL_EXAMPLES:
        model = networks.Transformer(CONFIGS[known], nnx.Rngs(0))
    else:
        model = networks.abstract(CONFIGS[known])
    if not optimizer:
        return model
    return {
        "model": model,
        "opt": adam(model) if known in REAL_EXAMPLES else nnx.eval_shape(adam, model),
    }


@contextmanager
def needing_flax() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "The example models need flax and optax: run `pip install flax optax`, "
            "or pass a tree of your own."
        ) from error


def find_config(model: Any) -> tuple[str, Config]:
    """A name to show, and the architecture."""
    if isinstance(model, Mapping):
        return f"a {_family_of(model)} config", read_config(model)
    if not isinstance(model, str | PathLike):
        raise TypeError(
            "The model must be an example's name, a hub id, the path of a config.json or its "
            f"dict, not a {type(model).__name__}. For a step of your own, use jv.Step."
        )
    if isinstance(model, PathLike):
        return str(model), _read_file(Path(model), str(model))
    name = model.strip().strip("'\"")
    limits.require(len(name), limits.TYPED_CHARACTERS, "characters", "Give a name, path or dict.")
    is_bare = Path(name).name == name
    if is_bare and (known := matching_name(name, CONFIGS)):
        return known, CONFIGS[known]
    if is_on_hub(name):
        name = name.removeprefix(HUB).removeprefix(_HUB_PAGE).rstrip("/")
        return name, _read_file(_downloaded(name), name)
    if not name or (is_bare and not name.endswith(".json") and not Path(name).exists()):
        raise ValueError(
            f"There is no example {name!r}.{_nearest_example(name)} Choose from "
            f"{', '.join(CONFIGS)}. Or give a hub id such as 'Qwen/Qwen3-4B', or a config.json."
        )
    return name, _read_file(Path(name), name)


def is_on_hub(name: str) -> bool:
    """Whether `find_config` asks the hub for the model of this name."""
    return name.startswith((HUB, _HUB_PAGE)) or is_model_id(name)


def config_file(model: Any) -> Path | None:
    """The file that `find_config` reads for `model`, if it is one of the user's own."""
    if isinstance(model, Mapping) or not model:
        return None
    name = str(model).strip().strip("'\"")
    if isinstance(model, str) and Path(name).name == name and matching_name(name, CONFIGS):
        return None
    file = _config_in(Path(name))
    return file.absolute() if file.is_file() else None


def _config_in(path: Path) -> Path:
    path = path.expanduser()
    return path / "config.json" if path.is_dir() else path


def _downloaded(model: str) -> Path:
    try:
        return download_config(model)
    except OSError as error:
        raise type(error)(f"{error}{_nearest_example(model.partition('/')[2])}") from error


def _nearest_example(name: str) -> str:
    near = closest(name, CONFIGS)
    return f" The nearest example's name is {near!r}." if near else ""


def _read_file(path: Path, name: str) -> Config:
    file = _config_in(path)
    if not file.is_file():
        raise FileNotFoundError(
            f"There is no file {file.absolute()}. Give a config.json or its folder. For a model "
            f"on the hub, write '{HUB}owner/name'."
        )
    limits.require(file.stat().st_size, _LARGEST_FILE, "bytes", "Give the model's config.json.")
    try:
        fields = json.loads(file.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{name} is no config.json: it does not hold one object of fields.")
    try:
        return read_config(fields)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class _Fields:
    """A config's fields. It remembers what was read, so that nothing else goes unnoticed."""

    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self._given = {str(name): value for name, value in given.items()}
        self._prefix = prefix
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """A field that is null counts as absent."""
        self._asked.add(name)
        value = self._given.get(name)
        if value is None and default is _REQUIRED:
            near = closest(name, self._given.keys() - self._asked)
            hint = f" Is {near!r} meant for it?" if near else " Add it."
            raise ValueError(f"The config has no {self._prefix}{name}.{hint}")
        if value is None:
            return default
        try:
            plain = value.item() if isinstance(value, np.generic) else value
            return msgspec.convert(plain, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"{self.quote(name)} is not valid. {error}.") from None

    def quote(self, name: str) -> str:
        return f"The config's {self._prefix}{name} = {reprlib.repr(self._given.get(name))}"

    def unknown(self, family: str) -> list[str]:
        """The fields that are set and were not read. Raise if one may change the model."""
        found = []
        for name, value in self._given.items():
            if name in self._asked or value is None or _HARMLESS.fullmatch(name):
                continue
            if value == _ASSUMED[name] if name in _ASSUMED else not value:
                continue
            if name in _ASSUMED or _ABOUT_THE_MODEL.search(name.lower()):
                near = closest(name, self._asked - self._given.keys())
                hint = f" Did you mean {near}?" if near else ""
                raise ValueError(
                    f"{self.quote(name)} is not implemented for {family}, and may change the "
                    f"model.{hint} To plan without it, pass the config as a dict that lacks it."
                )
            found.append(f"the unknown field {self._prefix}{name}")
        return found


def _family_of(given: Mapping[str, Any]) -> str:
    fields = _Fields(given)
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


def read_config(given: Mapping[str, Any]) -> Config:
    family = _family_of(given)
    fields = _Fields({k: v for k, v in given.items() if k not in ("architectures", "model_type")})
    config = _gpt2(fields) if family == "gpt2" else _llama_like(fields, family)
    if family in ("mixtral", "qwen3_moe"):
        config = _with_experts(config, fields, family)
    _require_few_stacks(config)
    left_out = [what for name, what in _LEFT_OUT.items() if fields.get(name, float | bool, 0)]
    return replace(config, left_out=(*dict.fromkeys(left_out), *fields.unknown(family)))


def read_saved_config(saved: Mapping[str, Any]) -> Config:
    """From the fields of a `Config` itself, as a design has them. People edit those too."""
    fields = _Fields(saved)
    for name in ("width", "mlp", "heads", "kv_heads", "vocabulary", "head"):
        fields.get(name, Size)
    for name in ("positions", "experts", "chosen_experts", "expert_mlp"):
        fields.get(name, _Count, 0)
    layers, windows = fields.get("layers", _Layers), fields.get("windows", list[_Count], [])
    fields.get("activation", Literal[_ACTIVATIONS], "silu")
    fields.get("dtype", Literal["float32", "bfloat16", "float16"], "bfloat16")
    config = msgspec.convert(saved, Config, strict=False)
    _require_multiple(config.heads, "heads", config.kv_heads, "kv_heads")
    if config.head % 2 and not config.positions:
        raise ValueError(f"Rotary positions need an even head, and this config's is {config.head}.")
    if len(windows) not in (0, layers):
        raise ValueError(f"The config has windows for {len(windows)} layers, of {layers}.")
    if config.experts and not (config.expert_mlp and 0 < config.chosen_experts <= config.experts):
        raise ValueError("The config's experts need an expert_mlp, and chosen_experts among them.")
    _require_few_stacks(config)
    return config


def _require_few_stacks(config: Config) -> None:
    fix = "Give the layers a pattern that repeats."
    number = sum(len(run.stacks) for run in layer_runs(config))
    limits.require(number, _MOST_STACKS, "stacks of unlike layers", fix)


def _gpt2(fields: _Fields) -> Config:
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


def _llama_like(fields: _Fields, family: str) -> Config:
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


def _with_experts(config: Config, fields: _Fields, family: str) -> Config:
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


def _biases(fields: _Fields, family: str) -> tuple[str, ...]:
    if family == "qwen2":
        return ("qkv",)
    biases: tuple[str, ...] = ()
    if family in ("llama", "qwen3", "qwen3_moe") and fields.get("attention_bias", bool, False):
        biases += ("qkv", "o")
    if family == "llama" and fields.get("mlp_bias", bool, False):
        biases += ("mlp",)
    return biases


def _windows(fields: _Fields, family: str, layers: int) -> tuple[int, ...]:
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


def _rope(fields: _Fields, family: str) -> Rope:
    """`transformers` 5 writes rope_parameters, where 4 wrote rope_theta and rope_scaling."""
    newer, older = (fields.get(name, dict, {}) for name in ("rope_parameters", "rope_scaling"))
    own = _Fields(older or newer, "rope_scaling." if older else "rope_parameters.")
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


def _activation(fields: _Fields, name: str, default: str) -> str:
    given = fields.get(name, str, default).strip().lower()
    if given not in (*_ACTIVATIONS, *_ALSO_CALLED):
        choices = ", ".join(_ACTIVATIONS)
        raise ValueError(f"{fields.quote(name)} is not implemented. Choose from {choices}.")
    return _ALSO_CALLED.get(given, given)


def _require_multiple(whole: int, name: str, part: int, part_name: str) -> None:
    if whole % part:
        raise ValueError(f"The config's {name}, {whole}, is no multiple of {part_name}, {part}.")
