"""Notebook 01: its two devices, and its picture of the fixes."""

from collections.abc import Mapping
from typing import Any

from jaxviz.checks.transfers import default_devices
from jaxviz.figures import charts, theme
from jaxviz.placement.reader import inspect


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
