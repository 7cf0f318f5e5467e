"""How a model is trained, and the checks on what users give for that."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax.numpy as jnp

from jaxviz import limits

# The values that a layer saves for the backward pass, beside its input. "none" saves all.
SAVED = {"minimal": ("qkv", "o", "mlp"), "qkv": ("qkv",), "full": ()}
REMATS = ("none", *SAVED)
DTYPES = {"float32": ("f32", "fp32"), "bfloat16": ("bf16",)}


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
