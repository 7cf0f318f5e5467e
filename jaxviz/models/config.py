"""What a transformer is made of, how its layers stack, and the options that it trains with."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxviz import limits

ATTENTION_TILE = 256  # The tokens along each side of a tile of attention scores.
USUAL_LENGTH = 4096  # Of a sequence, for a model whose positions have no limit.
_LONGEST_PATTERN = 8  # Chosen: the most layers in a pattern that repeats.
# The values that a layer saves for the backward pass, beside its input. "none" saves all.
SAVED = {"minimal": ("qkv", "o", "mlp"), "qkv": ("qkv",), "full": ()}
REMATS = ("none", *SAVED)
DTYPES = {"float32": ("f32", "fp32"), "bfloat16": ("bf16",)}


class Kind(NamedTuple):
    """What may differ from layer to layer. A `window` of 0 attends to all earlier tokens."""

    is_sparse: bool
    window: int


@dataclass(frozen=True)
class Rope:
    """Rotary positions. With a `scaling`, slow rotations are made `factor` times slower."""

    theta: float = 10_000.0
    scaling: str = "default"
    factor: float = 1.0
    trained_length: int = 0
    # A rotation that turns more often than `many_turns` in `trained_length` is left as it is.
    few_turns: float = 0.0
    many_turns: float = 0.0


@dataclass(frozen=True)
class Config:
    """A model's architecture.

    Attributes:
        head: The size of one head. 0 stands for `width // heads`.
        positions: The number of learned positions. Setting it makes the model a GPT-2, with
            LayerNorm, an MLP without a gate, and no rotation.
        biases: Which of "qkv", "o" and "mlp" have one.
        windows: Each layer's sliding window, if any layer has one.
        dense_layers: In a model with experts, the layers that have a plain MLP.
        chosen_experts: How many experts a token goes to.
        normalizes_routing: Whether the weights of a token's experts are scaled to sum to 1.
        dtype: That of the published weights.
        left_out: What the model's config asks of training, and the step does not do.
    """

    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    head: int = 0
    positions: int = 0
    rope: Rope = field(default_factory=Rope)
    activation: str = "silu"
    epsilon: float = 1e-6
    biases: tuple[str, ...] = ()
    is_tied: bool = False
    has_qk_norm: bool = False
    windows: tuple[int, ...] = ()
    experts: int = 0
    chosen_experts: int = 0
    expert_mlp: int = 0
    dense_layers: tuple[int, ...] = ()
    normalizes_routing: bool = True
    dtype: str = "bfloat16"
    left_out: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["head"] = self.head or self.width // self.heads

    @property
    def kinds(self) -> list[Kind]:
        """The kind of each layer."""
        return [
            Kind(
                is_sparse=self.experts > 0 and layer not in self.dense_layers,
                window=self.windows[layer] if self.windows else 0,
            )
            for layer in range(self.layers)
        ]

    def model_flops(self, length: int) -> int:
        """Forward and backward for one sequence, as utilisation is usually reckoned.

        Nothing counts twice for being recomputed, and attention counts in full, unmasked.
        """
        weights = self.width * self.vocabulary
        for kind in self.kinds:
            weights += 2 * self.width * self.head * (self.heads + self.kv_heads)
            if kind.is_sparse:
                weights += self.width * (self.experts + 3 * self.chosen_experts * self.expert_mlp)
            else:
                weights += (2 if self.positions else 3) * self.width * self.mlp
        seen = sum(min(kind.window or length, length) for kind in self.kinds)
        return 6 * length * (weights + 2 * self.heads * self.head * seen)


def _gpt(width: int, layers: int, heads: int, positions: int) -> Config:
    sizes = Config(width, 4 * width, layers, heads, heads, 50257, positions=positions)
    biases = ("qkv", "o", "mlp")
    return replace(sizes, activation="gelu_new", epsilon=1e-5, biases=biases, is_tied=True)


def _llama(*sizes: int, theta: float = 1e4) -> Config:
    width, mlp, layers, heads, kv_heads, vocabulary = sizes
    return Config(width, mlp, layers, heads, kv_heads, vocabulary, rope=Rope(theta), epsilon=1e-5)


def _qwen3(*sizes: int) -> Config:
    return replace(_llama(*sizes, theta=1e6), head=128, epsilon=1e-6, has_qk_norm=True)


def _sparse(dense: Config, experts: int, chosen: int, mlp: int) -> Config:
    return replace(dense, experts=experts, chosen_experts=chosen, expert_mlp=mlp)


# The sizes are width, MLP, layers, heads, key-value heads and vocabulary.
_TINY = Config(128, 512, 4, 8, 4, 512, dtype="float32")
_MISTRAL = _llama(4096, 14336, 32, 32, 8, 32000, theta=1e6)
CONFIGS = {
    "transformer": _TINY,
    "transformer-moe": _sparse(_TINY, 4, 2, 128),
    "gpt-2": replace(_gpt(768, 12, 12, 1024), dtype="float32"),
    "gpt-3-175b": _gpt(12288, 96, 96, 2048),
    "llama-2-7b": _llama(4096, 11008, 32, 32, 32, 32000),
    "llama-2-70b": _llama(8192, 28672, 80, 64, 8, 32000),
    "llama-3-8b": _llama(4096, 14336, 32, 32, 8, 128256, theta=5e5),
    "llama-3-70b": _llama(8192, 28672, 80, 64, 8, 128256, theta=5e5),
    "llama-3-405b": _llama(16384, 53248, 126, 128, 8, 128256, theta=5e5),
    "mistral-7b": _MISTRAL,
    "mixtral-8x7b": _sparse(_MISTRAL, 8, 2, 14336),
    "qwen2-7b": replace(
        _llama(3584, 18944, 28, 28, 4, 152064, theta=1e6), epsilon=1e-6, biases=("qkv",)
    ),
    "qwen3-8b": _qwen3(4096, 12288, 36, 32, 8, 151936),
    "qwen3-30b-a3b": _sparse(_qwen3(2048, 6144, 48, 32, 4, 151936), 128, 8, 768),
}


def matching_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that differs from `name` only in case, spacing and punctuation."""

    def letters(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    return next((choice for choice in known if letters(choice) == letters(name)), None)


class LayerRun(NamedTuple):
    """A pattern of layers that repeats. Each place in the pattern has a stack of weights."""

    stacks: dict[str, Kind]
    repeats: int


def layer_runs(config: Config) -> list[LayerRun]:
    """Layers that are all alike make the stack "layers". Others are named by their first layer."""
    kinds = config.kinds
    if len(set(kinds)) == 1:
        return [LayerRun({"layers": kinds[0]}, len(kinds))]
    found, first = [], 0
    while first < len(kinds):
        period, repeats = _longest_repetition(kinds[first:])
        found.append(
            LayerRun({f"layers_{n}": kinds[n] for n in range(first, first + period)}, repeats)
        )
        first += period * repeats
    return found


def _longest_repetition(kinds: list[Kind]) -> tuple[int, int]:
    """The length of the pattern that covers most from the start, and how often it stands there."""
    best = (1, 1)
    for period in range(1, _LONGEST_PATTERN + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `training_step` that do not depend on the batch's shape."""

    remat: str = "full"
    accumulation: int = 1
    param_dtype: str = "float32"
    moment_dtype: str = "float32"
    compute_dtype: str = "bfloat16"
    capacity_factor: float = 1.0

    @classmethod
    def read(cls, remat: Any, accumulation: Any, capacity_factor: Any, **dtypes: Any) -> "Options":
        limits.require_positive(accumulation, "accumulation")
        if not (isinstance(capacity_factor, Real) and float(capacity_factor) > 0):
            raise ValueError(f"capacity_factor must be a number above 0, not {capacity_factor!r}.")
        named = {option: _dtype_name(option, given) for option, given in dtypes.items()}
        return cls(
            _remat_name(remat), accumulation, capacity_factor=float(capacity_factor), **named
        )


def _remat_name(given: Any) -> str:
    name = str(given).strip().lower()
    name = {"true": "full", "false": "none", "save_qkv_proj": "qkv"}.get(name, name)
    if name not in REMATS:
        raise ValueError(
            f"There is no remat {given!r}. Choose from {', '.join(map(repr, REMATS))}. "
            "True means 'full', and False 'none'."
        )
    return name


def _dtype_name(option: str, given: Any) -> str:
    text = given.strip().lower() if isinstance(given, str) else None
    for name, short in DTYPES.items():
        if text in (name, *short) or (given is not None and given == getattr(jnp, name)):
            return name
    raise ValueError(f"{option} must be 'float32' or 'bfloat16', not {given!r}.")
