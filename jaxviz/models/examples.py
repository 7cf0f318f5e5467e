"""Example training states, by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxviz.models.config import CONFIGS, matching_name

REAL = ("transformer", "mlp", "cnn", "transformer-moe")
NAMES = tuple(dict.fromkeys([*REAL, *CONFIGS]))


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
    known = matching_name(name, NAMES)
    if known is None:
        raise ValueError(f"There is no example {name!r}. Choose from {', '.join(NAMES)}.")
    with needing_flax():
        import optax
        from flax import nnx
    from jaxviz.models import classifiers, transformer

    def adam(model: nnx.Module) -> nnx.Optimizer:
        return nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    model: nnx.Module
    if known in ("mlp", "cnn"):
        model = (classifiers.MLP if known == "mlp" else classifiers.CNN)(nnx.Rngs(0))
    elif known in REAL:
        model = transformer.Transformer(CONFIGS[known], nnx.Rngs(0))
    else:
        model = transformer.abstract(CONFIGS[known])
    if not optimizer:
        return model
    return {"model": model, "opt": adam(model) if known in REAL else nnx.eval_shape(adam, model)}


@contextmanager
def needing_flax() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "The example models need flax and optax: run `pip install flax optax`, "
            "or pass a tree of your own."
        ) from error
