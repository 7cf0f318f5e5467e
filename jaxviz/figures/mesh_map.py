"""The device grid of a mesh. Its last split axis runs across, and earlier ones down."""

import math

import numpy as np

from jaxviz.figures import grid, theme
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.hosts import crossing, hosts_of
from jaxviz.placement.devices import DeviceMesh


def draw_mesh_map(
    mesh: DeviceMesh, hardware: Hardware | None = None, *, compact: bool = False
) -> theme.Drawing:
    last = max((axis for axis, size in enumerate(mesh.axis_sizes) if size > 1), default=0)
    rows, columns = math.prod(mesh.axis_sizes[:last]), math.prod(mesh.axis_sizes[last:])
    processes = hosts_of(mesh, hardware)
    hosts = {int(process): number for number, process in enumerate(np.unique(processes))}
    has_hosts = hardware is not None or not mesh.planned
    where = crossing(mesh, processes) if has_hosts else "Planned devices have no hosts."
    facts = [f"Axes: {mesh}.", f"Colour shows the host. {where}" if len(hosts) > 1 else where]

    def coordinates(row: int, column: int) -> list[str]:
        indices = np.unravel_index(row * columns + column, mesh.axis_sizes) if mesh.sizes else ()
        return [f"{name}={index}" for name, index in zip(mesh.axis_names, indices, strict=True)]

    def cell(row: int, column: int) -> grid.Cell:
        device = mesh.roster[row * columns + column]
        process = int(processes.flat[row * columns + column])
        host = [f"host {process}"] if has_hosts else []
        text = str(device.id if mesh.planned or columns > (4 if compact else 12) else device)
        if len(hosts) > 1 and columns <= 4 and not compact:
            text += f" · {host[0]}"
        hover = [str(device), *host, ", ".join(coordinates(row, column))]
        return grid.Cell(hosts[process], text, hover)

    down = grid.Side(rows, 16 if compact else 32, lambda row: ", ".join(coordinates(row, 0)[:last]))
    across = grid.Side(
        columns, 8 if compact else 32, lambda c: "".join(coordinates(0, c)[last : last + 1])
    )
    lines = theme.heading(f"A mesh of {mesh.roster}", facts, 50 if compact else 120)
    return grid.draw_grid(lines, down, across, cell, compact)
