"""Example training states, by name."""

import re
from typing import Any

_REAL = ("transformer", "mlp", "cnn")
NAMES = (*_REAL, "gpt-2", "llama-3-8b", "llama-3-70b", "llama-3-405b", "mixtral-8x7b")


def example(name: str, *, optimizer: bool = True) -> Any:
    """Build an example training state to explore. It needs flax and optax.

    Args:
        name: "transformer", "mlp" and "cnn" hold real arrays. "gpt-2", "llama-3-8b",
            "llama-3-70b", "llama-3-405b" and "mixtral-8x7b" hold only shapes, and take no memory.
        optimizer: Whether to add an Adam optimizer.

    Returns:
        `{"model": ..., "opt": ...}`, an nnx model with its optimizer; or else the model alone.

    Example:
        >>> jv.inspect(jv.example("mlp"))["model/output/kernel"].shape
        (256, 10)
    """
    known = {_letters(known): known for known in NAMES}.get(_letters(name))
    if known is None:
        raise ValueError(f"There is no example {name!r}. Choose from {', '.join(NAMES)}.")
    try:
        import optax
        from flax import nnx
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "The example models need flax and optax: run `pip install flax optax`, "
            "or pass a tree of your own."
        ) from error
    from jaxviz.models import classifiers, transformer

    def adam(model: nnx.Module) -> nnx.Optimizer:
        return nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    model: nnx.Module
    if known in ("mlp", "cnn"):
        model = (classifiers.MLP if known == "mlp" else classifiers.CNN)(nnx.Rngs(0))
    elif known == "transformer":
        model = transformer.Transformer(transformer.CONFIGS[known], nnx.Rngs(0))
    else:
        model = transformer.abstract(transformer.CONFIGS[known])
    if not optimizer:
        return model
    return {"model": model, "opt": adam(model) if known in _REAL else nnx.eval_shape(adam, model)}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
