"""Notebook 01: its two devices, and its picture of the fixes.

`init_conv` and its ways serve released copies of the notebook, which do not define their own.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

from jaxviz.checks.transfers import default_devices
from jaxviz.figures import charts, theme
from jaxviz.placement.reader import inspect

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


def what_moves(before: Any, fixed: Mapping[str, Any]) -> theme.Figure:
    """Draw where each of several fixes puts the leaves of a tree.

    Args:
        before: A tree whose arrays are each on one device.
        fixed: The same tree after each fix, by the fix's name.

    Returns:
        A plotly figure, with a row for each fix and a column for each leaf.

    Example:
        >>> from jaxviz.workshop.split_parameters import what_moves
        >>> bias = jnp.zeros(4)
        >>> figure = what_moves([bias], {"put": [jax.device_put(bias, jax.devices()[1])]})
        >>> figure.data[0].text[1][0]
        'cpu:0 → cpu:1, committed'
    """
    names = ["no fix", *fixed]
    trees = [inspect(tree) for tree in (before, *fixed.values())]
    paths = trees[0].paths

    def cell(row: int, column: int) -> charts.Cell:
        was, now = trees[0][paths[column]], trees[row][paths[column]]
        text = str(now.devices[0])
        if now.devices != was.devices:
            text = f"{was.devices[0]} → {text}"
        text += ", committed" if now.committed else ", uncommitted"
        return charts.Cell(charts.GOOD if now.committed else charts.BAD, text, [now.path, text])

    lines = theme.heading("Where each fix puts the parameters", ["An arrow marks a move."], 120)
    down = charts.Side(len(names), len(names), names.__getitem__)
    across = charts.Side(len(paths), len(paths), paths.__getitem__)
    return theme.Figure(charts.draw_grid(lines, down, across, cell, compact=False))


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
