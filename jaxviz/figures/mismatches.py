"""Where a result differs from its reference. A cell covers a block of a large result."""

import math

import numpy as np

from jaxviz.checks.function import FunctionReport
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
        value, right = (f"{x[block].flat[worst].item():.4g}" for x in (got, expected))
        if not (number := int(wrong[block].sum())):
            return grid.Cell(grid.GOOD, value if is_whole else "", ["agrees"])
        hover = [f"{number:,} of {wrong[block].size:,} differ", f"{value}, not {right}"]
        text = f"{value} ≠ {right}" if is_whole else f"{100 * number / wrong[block].size:.3g}%"
        return grid.Cell(grid.BAD, text, hover)

    facts = [
        f"Run on {report.where}. "
        + (
            "Cells read: as placed ≠ reference."
            if is_whole
            else "Cells give the share that differs."
        ),
        "Leading dimensions are flattened into rows." * (len(shape) > 2),
        f"{count(len(others), 'more leaf')} differ; see the findings." * bool(others),
    ]
    title = f"{first.path} {shape}: {wrong.sum():,} of {count(wrong.size, 'value')} differ"
    lines = [*theme.heading(title, facts, 120), grid.verdict_legend("agrees", "differs")]
    down = grid.Side(len(rows), _MOST_ROWS, lambda row: _span(rows[row]) * (len(shape) > 1))
    across = grid.Side(len(columns), _MOST_COLUMNS, lambda c: _span(columns[c]) * bool(shape))
    return grid.draw_grid(lines, down, across, cell, compact=False)


def _blocks(length: int, most: int) -> list[slice]:
    step = -(-length // most)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _span(block: slice) -> str:
    return str(block.start) if block.stop == block.start + 1 else f"{block.start}:{block.stop}"
