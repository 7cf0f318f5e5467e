"""Where a result differs from its reference. A cell covers a block of a large result."""

import math

import numpy as np

from jaxviz.checks.function import FunctionReport
from jaxviz.checks.function.calls import is_update
from jaxviz.figures import grid, theme
from jaxviz.text import count

_MOST_ROWS, _MOST_COLUMNS = 16, 16


def draw_mismatches(report: FunctionReport) -> theme.Drawing:
    first, *others = report.mismatches
    shape = first.wrong.shape
    flat = (math.prod(shape[:-1]), math.prod(shape[-1:]))
    got, expected, wrong = (x.reshape(flat) for x in (first.got, first.expected, first.wrong))
    rows, columns = _blocks(flat[0], _MOST_ROWS), _blocks(flat[1], _MOST_COLUMNS)
    is_whole = (len(rows), len(columns)) == flat

    def cell(row: int, column: int) -> grid.Cell:
        block = (rows[row], columns[column])
        worst = np.argmax(wrong[block])
        pair = [side[block].flat[worst].item() for side in (got, expected)]
        if not (number := int(wrong[block].sum())):
            return grid.Cell(grid.GOOD, f"{pair[0]:.4g}" if is_whole else "", ["agrees"])
        value, right = _told_apart(*pair)
        hover = [f"{number:,} of {wrong[block].size:,} differ", f"{value}, not {right}"]
        text = f"{value} ≠ {right}" if is_whole else f"{100 * number / wrong[block].size:.3g}%"
        return grid.Cell(grid.BAD, text, hover)

    reading = "read: as placed ≠ reference" if is_whole else "give the share that differs"
    facts = [f"Run on {report.where}. Cells {reading}."]
    if is_update(first.path):
        facts.append("The function updates this argument in place.")
    if len(shape) > 2:
        facts.append("Leading dimensions are flattened into rows.")
    if others:
        facts.append(f"The findings name {count(len(others), 'more leaf')} with a difference.")
    title = f"{first.path} {shape}: {wrong.sum():,} of {count(wrong.size, 'value')} differ"
    lines = [*theme.heading(title, facts, 120), grid.verdict_legend("agrees", "differs")]
    down = grid.Side(len(rows), _MOST_ROWS, lambda r: _span(rows[r]) if shape[1:] else "")
    across = grid.Side(len(columns), _MOST_COLUMNS, lambda c: _span(columns[c]) if shape else "")
    return grid.draw_grid(lines, down, across, cell, compact=False)


def _told_apart(one: complex, other: complex) -> tuple[str, str]:
    """Both numbers, with as many digits as it takes: a small step changes only the last ones."""
    for digits in range(4, 18):
        texts = f"{one:.{digits}g}", f"{other:.{digits}g}"
        if texts[0] != texts[1]:
            return texts
    return str(one), str(other)


def _blocks(length: int, most: int) -> list[slice]:
    step = -(-length // most)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _span(block: slice) -> str:
    return str(block.start) if block.stop == block.start + 1 else f"{block.start}:{block.stop}"
