"""The pictures of checks: a launch's GPUs, copies between devices, and mismatched results."""

import math
from itertools import accumulate

import numpy as np

from jaxviz.checks.function.comparison import FunctionReport, is_update
from jaxviz.checks.transfers import SIZES, TransferReport
from jaxviz.cluster.launch import LaunchReport
from jaxviz.figures import charts, theme
from jaxviz.placement.devices import Roster
from jaxviz.text import count, ranges, size

# Neighbouring processes alternate between two cool colours, which leaves the warm ones to faults.
_LAUNCH_COLOURS = (theme.BLUE, theme.TEAL, theme.ALERT, theme.YELLOW)
_IDLE, _NO_OWN_GPU = 2, 3  # Indices into those.
_MOST_NODES, _MOST_GPUS, _NODE_HEIGHT = 10, 16, 36
_MOST_BLOCKS = 16  # Along each side of a mismatched array. A larger one is cut into blocks.


def draw_launch(report: LaunchReport) -> theme.Drawing:
    """Nodes by GPUs, with the processes that take each GPU."""
    nodes = report.nodes
    if not nodes:
        return theme.words_only(report.summary, "So there is no layout to draw.")
    first_rank = [0, *accumulate(node.tasks for node in nodes)]
    gpus = max(len(node.owners) for node in nodes)
    # One more column holds the processes that ask for a GPU that is not there.
    columns = gpus + any(node.stranded for node in nodes)

    def cell(row: int, column: int) -> charts.Cell:
        node = nodes[row]
        if len(node.owners) <= column < gpus or (column == gpus and not node.stranded):
            return charts.Cell(None, "", [f"node {row}"])
        tasks = node.stranded if column == gpus else node.owners[column]
        place = f"node {row}" if column == gpus else f"node {row}, GPU {column}"
        if not tasks:
            return charts.Cell(_IDLE, "idle", [place, "allocated, but no process takes it"])
        ranks = ranges([first_rank[row] + task for task in tasks])
        name = f"processes {ranks}" if len(tasks) > 1 else f"process {ranks}"
        text = name if columns <= 9 else ranks
        if column == gpus:
            return charts.Cell(
                _NO_OWN_GPU, text, [place, name, "asked for a GPU that is not there"]
            )
        colour = _NO_OWN_GPU if len(tasks) > 1 else (row + tasks[0]) % 2
        return charts.Cell(colour, text, [place, name])

    notes = [f"{count(first_rank[-1], 'task')} on {count(len(nodes), 'node')}."]
    if not report.exact:
        notes[0] += " This is one layout that the script allows; Slurm may choose another."
    key = {"in use": theme.BLUE, "idle": theme.ALERT, "no GPU of its own": theme.YELLOW}
    legend = theme.coloured("■", theme.TEAL) + theme.legend(key)
    lines = [*theme.heading(report.summary, notes, 120), legend]
    down = charts.Side(len(nodes), _MOST_NODES, "node {}".format)
    across = charts.Side(columns, _MOST_GPUS, lambda c: f"GPU {c}" if c < gpus else "missing")
    drawing = charts.draw_grid(lines, down, across, cell, compact=False)

    # The grid's own palette has warm colours, among which idle GPUs would not stand out.
    [trace], frame = drawing["data"], drawing["layout"]
    blank = [theme.EMPTY] * (len(theme.TILE_COLOURS) + 1 - len(_LAUNCH_COLOURS))
    trace["colorscale"] = theme.heatmap([], [*_LAUNCH_COLOURS, *blank])["colorscale"]
    margin = frame["margin"]
    frame["height"] = margin["t"] + margin["b"] + _NODE_HEIGHT * len(down.shown)
    return drawing


def draw_transfers(report: TransferReport) -> theme.Drawing:
    """Sources by destinations, with the speed or the fault of each copy."""
    devices = report.devices
    by_pair = {(t.source, t.destination): t for t in report.transfers}

    def cell(row: int, column: int) -> charts.Cell:
        if (transfer := by_pair.get((devices[row], devices[column]))) is None:
            return charts.Cell(None, "", ["the same device"])
        route = f"{transfer.source} → {transfer.destination}"
        if transfer.fault:
            sizes = ", ".join(map(size, transfer.bad_sizes))
            return charts.Cell(charts.BAD, transfer.fault, [route, f"{transfer.fault} at {sizes}"])
        speed = f"{(transfer.bytes_per_second or 0) / 1e9:.1f}"
        return charts.Cell(charts.GOOD, speed, [route, f"intact, {speed} GB/s"])

    broken = sum(transfer.fault is not None for transfer in report.transfers)
    pairs = count(len(by_pair), "ordered pair")
    title = f"{broken or 'None'} of {pairs} corrupt, on {Roster.of(devices)}"
    if not by_pair:
        title = f"No copy was tried on {Roster.of(devices)}"
    facts = [f"Numbers are GB/s, from one timed copy of {size(SIZES[-1])}."]
    if all(device.platform == "cpu" for device in devices):
        facts.append("These devices share the host's memory, so speeds say nothing about hardware.")
    if report.custom_copy:
        facts.append("Made by a custom copy function: a fault here may be injected, not real.")
    lines = [*theme.heading(title, facts, 120), charts.verdict_legend("intact", "corrupt")]
    number = max(len(devices), 1)
    down = charts.Side(len(devices), number, lambda row: f"from {devices[row]}")
    across = charts.Side(len(devices), number, lambda column: f"to {devices[column]}")
    return charts.draw_grid(lines, down, across, cell, compact=False)


def draw_mismatches(report: FunctionReport) -> theme.Drawing:
    """The first result that differs from the reference, and where in it."""
    first, *others = report.mismatches
    shape = first.wrong.shape
    flat = (math.prod(shape[:-1]), math.prod(shape[-1:]))
    got, expected, wrong = (x.reshape(flat) for x in (first.got, first.expected, first.wrong))
    rows, columns = _blocks(flat[0], _MOST_BLOCKS), _blocks(flat[1], _MOST_BLOCKS)
    is_whole = (len(rows), len(columns)) == flat

    def cell(row: int, column: int) -> charts.Cell:
        block = (rows[row], columns[column])
        worst = np.argmax(wrong[block])
        pair = [side[block].flat[worst].item() for side in (got, expected)]
        if not (number := int(wrong[block].sum())):
            return charts.Cell(charts.GOOD, f"{pair[0]:.4g}" if is_whole else "", ["agrees"])
        value, right = _distinct_texts(*pair)
        hover = [f"{number:,} of {wrong[block].size:,} differ", f"{value}, not {right}"]
        text = f"{value} ≠ {right}" if is_whole else f"{100 * number / wrong[block].size:.3g}%"
        return charts.Cell(charts.BAD, text, hover)

    reading = "read: as placed ≠ reference" if is_whole else "give the share that differs"
    facts = [f"Run on {report.where}. Cells {reading}."]
    if is_update(first.path):
        facts.append("The function updates this argument in place.")
    if len(shape) > 2:
        facts.append("Leading dimensions are flattened into rows.")
    if others:
        facts.append(f"The findings name {count(len(others), 'more leaf')} with a difference.")
    title = f"{first.path} {shape}: {wrong.sum():,} of {count(wrong.size, 'value')} differ"
    lines = [*theme.heading(title, facts, 120), charts.verdict_legend("agrees", "differs")]
    down = charts.Side(len(rows), _MOST_BLOCKS, lambda r: _span(rows[r]) if shape[1:] else "")
    across = charts.Side(len(columns), _MOST_BLOCKS, lambda c: _span(columns[c]) if shape else "")
    return charts.draw_grid(lines, down, across, cell, compact=False)


def _distinct_texts(one: complex, other: complex) -> tuple[str, str]:
    """Both numbers, with as many digits as it takes: a small step changes only the last ones."""
    for digits in range(4, 18):
        texts = f"{one:.{digits}g}", f"{other:.{digits}g}"
        if texts[0] != texts[1]:
            return texts
    return str(one), str(other)


def _blocks(length: int, most: int) -> list[slice]:
    step = math.ceil(length / most)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _span(block: slice) -> str:
    return str(block.start) if block.stop == block.start + 1 else f"{block.start}:{block.stop}"
