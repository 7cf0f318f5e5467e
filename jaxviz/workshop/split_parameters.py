"""Notebook 01: the ways to initialise a convolution on a second device."""

from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from jaxviz.checks.transfers import default_devices

FIXES = ("under jit", "with out_shardings", "on the CPU, then device_put", "under default_device")
WAYS = ("as reported", *FIXES)


def two_devices() -> list[Any]:
    """Choose two devices.

    Returns:
        Two accelerators; or the only one and the CPU; or two simulated devices.

    Example:
        >>> from jaxviz.workshop.split_parameters import two_devices
        >>> first, second = two_devices()
    """
    return default_devices()[:2]


def init_conv(library: str, way: str, key_device: Any, input_device: Any) -> Any:
    """Initialise a Conv(64, (3, 3)) whose parameters are meant for the key's device.

    Args:
        library: "linen" or "nnx".
        way: One of `WAYS`.
        key_device: Where the random key is.
        input_device: Where the sample input is.

    Returns:
        The parameters.

    Example:
        >>> from jaxviz.workshop.split_parameters import init_conv, two_devices
        >>> first, second = two_devices()
        >>> jv.check(init_conv("linen", "under jit", second, second)).ok
        True
    """
    if library not in ("linen", "nnx") or way not in WAYS:
        raise ValueError(f"Choose 'linen' or 'nnx', and a way from {WAYS}.")

    def init(key: jax.Array, x: jax.Array) -> Any:
        if library == "linen":
            return nn.Conv(64, (3, 3)).init(key, x)
        return nnx.state(nnx.Conv(x.shape[-1], 64, (3, 3), rngs=nnx.Rngs(key)))

    key = jax.device_put(jax.random.key(0), key_device)
    x = jax.device_put(np.ones((5, 64, 64, 32), "float32"), input_device)
    if way == "under jit":
        return jax.jit(init)(key, x)
    if way == "with out_shardings":
        return jax.jit(init, out_shardings=key.sharding)(key, x)
    if way == "under default_device":
        with jax.default_device(key_device):
            return init(key, x)
    if way == "on the CPU, then device_put":
        cpu = jax.local_devices(backend="cpu")[0]
        with jax.default_device(cpu):
            return jax.device_put(init(*jax.device_put((key, x), cpu)), key_device)
    return init(key, x)
