"""A job's nodes by their GPUs, each labelled with the process that takes it."""

from itertools import accumulate

from jaxviz.cluster.launch import LaunchReport
from jaxviz.figures import cards, facts, grid, theme
from jaxviz.text import count, ranges

# Neighbouring processes alternate between two cool colours, which leaves the warm ones to faults.
_COLOURS = (theme.BLUE, theme.TEAL, theme.ALERT, theme.YELLOW)
_IDLE, _WITHOUT = 2, 3
_MOST_NODES, _MOST_GPUS, _ROW_HEIGHT = 10, 16, 36


def launch_text(report: LaunchReport) -> str:
    return f"{_verdict(report)}\n\n{facts.report_text(report)}"


def launch_card(report: LaunchReport) -> str:
    heading = cards.notice(_verdict(report)) if _is_undecided(report) else ""
    return heading + cards.report_card(report)


def _verdict(report: LaunchReport) -> str:
    return f"undecided: {report.summary}." if _is_undecided(report) else f"{report.summary}."


def _is_undecided(report: LaunchReport) -> bool:
    return report.used is None or (report.allocated is None and bool(report.nodes))


def draw_launch(report: LaunchReport) -> theme.Drawing:
    nodes = report.nodes
    if not nodes:
        return theme.words_only(report.summary, "So there is no layout to draw.")
    first = [0, *accumulate(node.tasks for node in nodes)]
    gpus = max(len(node.owners) for node in nodes)
    columns = gpus + any(node.stranded for node in nodes)

    def cell(row: int, column: int) -> grid.Cell:
        node = nodes[row]
        if len(node.owners) <= column < gpus or (column == gpus and not node.stranded):
            return grid.Cell(None, "", [f"node {row}"])
        tasks = node.stranded if column == gpus else node.owners[column]
        place = f"node {row}" if column == gpus else f"node {row}, GPU {column}"
        if not tasks:
            return grid.Cell(_IDLE, "idle", [place, "allocated, but no process takes it"])
        ranks = ranges([first[row] + task for task in tasks])
        name = f"processes {ranks}" if len(tasks) > 1 else f"process {ranks}"
        text = name if columns <= 9 else ranks
        if column == gpus:
            return grid.Cell(_WITHOUT, text, [place, name, "asked for a GPU that is not there"])
        colour = _WITHOUT if len(tasks) > 1 else (row + tasks[0]) % 2
        return grid.Cell(colour, text, [place, name])

    notes = [f"{count(first[-1], 'task')} on {count(len(nodes), 'node')}."]
    if not report.exact:
        notes[0] += " This is one layout that the script allows; Slurm may choose another."
    key = {"in use": theme.BLUE, "idle": theme.ALERT, "no GPU of its own": theme.YELLOW}
    legend = theme.coloured("■", theme.TEAL) + theme.legend(key)
    lines = [*theme.heading(report.summary, notes, 120), legend]
    down = grid.Side(len(nodes), _MOST_NODES, "node {}".format)
    across = grid.Side(columns, _MOST_GPUS, lambda c: f"GPU {c}" if c < gpus else "missing")
    drawing = grid.draw_grid(lines, down, across, cell, compact=False)

    # The grid's own palette has warm colours, among which idle GPUs would not stand out.
    [trace], frame = drawing["data"], drawing["layout"]
    blank = [theme.EMPTY] * (len(theme.TILE_COLOURS) + 1 - len(_COLOURS))
    trace["colorscale"] = theme.heatmap([], [*_COLOURS, *blank])["colorscale"]
    margin = frame["margin"]
    frame["height"] = margin["t"] + margin["b"] + _ROW_HEIGHT * len(down.shown)
    return drawing
