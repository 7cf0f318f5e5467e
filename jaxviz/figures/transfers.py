"""Source by destination: which copies arrived intact, and how fast."""

from jaxviz.checks.transfers import SIZES, TransferReport
from jaxviz.figures import grid, theme
from jaxviz.placement.devices import Roster
from jaxviz.text import count, size


def draw_transfers(report: TransferReport) -> theme.Drawing:
    devices = report.devices
    by_pair = {(t.source, t.destination): t for t in report.transfers}

    def cell(row: int, column: int) -> grid.Cell:
        if (transfer := by_pair.get((devices[row], devices[column]))) is None:
            return grid.Cell(None, "", ["the same device"])
        route = f"{transfer.source} → {transfer.destination}"
        if transfer.fault:
            sizes = ", ".join(map(size, transfer.bad_sizes))
            return grid.Cell(grid.BAD, transfer.fault, [route, f"{transfer.fault} at {sizes}"])
        speed = f"{(transfer.bytes_per_second or 0) / 1e9:.1f}"
        return grid.Cell(grid.GOOD, speed, [route, f"intact, {speed} GB/s"])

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
    lines = [*theme.heading(title, facts, 120), grid.verdict_legend("intact", "corrupt")]
    number = max(len(devices), 1)
    down = grid.Side(len(devices), number, lambda row: f"from {devices[row]}")
    across = grid.Side(len(devices), number, lambda column: f"to {devices[column]}")
    return grid.draw_grid(lines, down, across, cell, compact=False)
