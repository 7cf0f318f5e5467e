"""`jv.training_step`: a model's name or config, made into a `Step`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import jax

from jaxviz import limits
from jaxviz.display import Shown
from jaxviz.models import families
from jaxviz.models.config import REMATS, Config, Options
from jaxviz.models.examples import needing_flax
from jaxviz.placement.specs import Entry, axes_of, entry_of
from jaxviz.steps.arguments import Arrangement
from jaxviz.steps.records import LOGICAL_NAMES, Training
from jaxviz.steps.step import Step

# The arrays that have each dimension, and its position in them.
_DIMENSIONS = {
    "batch": [("batch", 0)],
    "length": [("batch", 1)],
    "heads": [(".*/attn/q/kernel", 2)],
    "mlp": [(".*/mlp/up", 3), (".*/mlp/up/kernel", 2)],
    "vocab": [(".*/head/kernel", 1), (".*/tokens/embedding", 0)],
    "expert": [(".*/mlp/up", 1)],
}


def _implied_logical_axes(specs: Mapping[str, Sequence[Entry]]) -> list[tuple[str, Entry]]:
    """`specs` has those of the batch and the weights, by path."""
    found = {name: _axes(specs, places) for name, places in _DIMENSIONS.items()}
    for name in ("heads", "mlp", "vocab"):
        # An axis that splits both the batch and a weight is FSDP: the weight is gathered for use.
        found[name] = tuple(axis for axis in found[name] if axis not in found["batch"])
    return [(name, entry_of(axes)) for name, axes in found.items()]


def _axes(specs: Mapping[str, Sequence[Entry]], places: list[tuple[str, int]]) -> tuple[str, ...]:
    for pattern, dimension in places:
        for path, spec in specs.items():
            if re.fullmatch(pattern, path):
                return axes_of(spec[dimension]) if dimension < len(spec) else ()
    return ()


_LONGEST = 2**19
_MOST_TOKENS = 2**31 - 1


def training_step(
    model: str | PathLike[str] | Mapping[str, Any],
    *,
    batch: int = 256,
    length: int | None = None,
    remat: bool | str = True,
    accumulation: int = 1,
    param_dtype: Any = "float32",
    moment_dtype: Any = "float32",
    compute_dtype: Any = "bfloat16",
    capacity_factor: float = 1.0,
) -> "TrainingStep":
    """Build an abstract, mixed-precision AdamW step for a language model. It needs flax and optax.

    Llama, Mistral, Qwen2, Qwen3, GPT-2, Mixtral and Qwen3-MoE are known. Any other is refused.

    Args:
        model: An example's name, a hub id, a `config.json` or its folder, or that file's dict.
        batch: The sequences in one step, on all devices together.
        length: The tokens in a sequence. By default 4,096, or all of a GPT-2's positions.
        remat: What a layer saves for the backward pass: everything ("none" or False), the
            results of its matmuls ("minimal"), q, k and v ("qkv"), or only its input ("full" or
            True). The rest is computed again.
        accumulation: The microbatches that the batch is worked through in, for one update.
        param_dtype: That of the stored weights: "float32" or "bfloat16".
        moment_dtype: That of AdamW's two moments.
        compute_dtype: That of the activations, and of the weights as they are used.
        capacity_factor: An expert's room, as a multiple of an even share of the tokens.

    Returns:
        A `Step` whose arguments are `state = {"params": ..., "opt": ...}`, which is donated, and
        `batch`. Its activations follow the plan's logical axes.

    Example:
        >>> step = jv.training_step("llama-3-8b", batch=16, length=4096, remat="minimal")
        >>> step.parameters, step.tokens
        (8030261248, 65536)
    """
    name, config = families.find_config(model)
    return TrainingStep(
        name,
        config,
        batch=batch,
        length=(config.positions or 4096) if length is None else length,
        remat=remat,
        accumulation=accumulation,
        param_dtype=param_dtype,
        moment_dtype=moment_dtype,
        compute_dtype=compute_dtype,
        capacity_factor=capacity_factor,
    )


class TrainingStep(Shown, Step):
    """A `Step` from `jv.training_step`.

    Attributes:
        model: The model's name.
        config: Its architecture.
        options: The keyword arguments of `training_step`, by name.
        remats: The choices for `remat`, from the least recomputation to the most.
        parameters: The number of weights.
        tokens: The tokens in one step.
        model_flops: The FLOPs of one step on all devices together, forward and backward. Nothing
            counts twice for being recomputed, and attention counts in full, as if unmasked.

    Example:
        >>> jv.training_step("gpt-2").options["remat"]
        'full'
    """

    remats = REMATS
    training: Training

    def __init__(self, model: str, config: Config, batch: int, length: int, **given: Any) -> None:
        options = Options.read(**given)
        _require_shape(config, batch, length, options.accumulation)
        with needing_flax():
            from jaxviz.models import training

        def step(state: dict[str, Any], batch: jax.Array) -> tuple[dict[str, Any], jax.Array]:
            return training.planned_update(config, options, state, batch)

        self._new_state = lambda key: training.new_state(config, options, key)
        state = jax.eval_shape(lambda: self.init(jax.random.key(0)))
        tokens = jax.ShapeDtypeStruct((batch, length), "int32")
        super().__init__(step, state, tokens, donate_argnums=0)
        self.model, self.config = model, config
        self.options = {"batch": batch, "length": length, **dataclasses.asdict(options)}
        self.parameters = sum(weight.size for weight in jax.tree.leaves(state["params"]))
        self.tokens = batch * length
        self.model_flops = batch * config.model_flops(length)
        shown = {k: v for k, v in self.options.items() if config.experts or k != "capacity_factor"}
        totals = (self.parameters, self.tokens, self.model_flops)
        self.training = Training(model, *totals, shown, config.left_out)

    def arranged(self, where: Arrangement) -> Arrangement:
        """A plan that names none of the model's logical axes gets those that its specs imply."""
        if any(name in LOGICAL_NAMES for name, _ in where.logical_axes):
            return where
        places = zip(self.arrays.paths, where.places, strict=True)
        specs = {path: tuple(x.spec) for path, x in places if not path.startswith("state/opt/")}
        return dataclasses.replace(where, logical_axes=_implied_logical_axes(specs))

    def replace(self, **options: Any) -> "TrainingStep":
        """Make the same model's step with some options changed.

        Args:
            **options: As for `training_step`.

        Returns:
            A new step.

        Example:
            >>> jv.training_step("gpt-2").replace(accumulation=4).options["accumulation"]
            4
        """
        if strays := options.keys() - self.options.keys():
            raise TypeError(
                f"There is no option {min(strays)!r}. Choose from {', '.join(self.options)}."
            )
        return TrainingStep(self.model, self.config, **(self.options | options))

    def init(self, key: jax.Array) -> dict[str, Any]:
        """Create a real state, to train with `step.fn(state, batch)`.

        Args:
            key: A random key.

        Returns:
            `{"params": ..., "opt": ...}`. Dimension 0 of a layer's weight counts the layers.

        Example:
            >>> state = jv.training_step("transformer").init(jax.random.key(0))
            >>> state["params"]["layers"]["mlp"]["up"]["kernel"].shape
            (4, 128, 512)
        """
        return self._new_state(key)


def _require_shape(config: Config, batch: int, length: int, accumulation: int) -> None:
    limits.require_positive(batch, "batch")
    limits.require_positive(length, "length")
    limits.require(length, _LONGEST, "tokens in a sequence", "Give a shorter length.")
    limits.require(batch * length, _MOST_TOKENS, "tokens in a step", "Give a smaller batch.")
    if length < 2:
        raise ValueError("length must be at least 2, so that there is a next token to predict.")
    if length > (config.positions or length):
        raise ValueError(
            f"This model has learned {config.positions:,} positions, so length cannot be "
            f"{length:,}. Give a shorter one, or raise n_positions in its config."
        )
    if batch % accumulation:
        raise ValueError(
            f"A batch of {batch:,} sequences does not split into {accumulation:,} equal "
            "microbatches. Give an accumulation that divides it."
        )
