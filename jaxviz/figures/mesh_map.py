"""The device grid of a mesh. Its last split axis runs across, and earlier ones down."""

import math

import numpy as np

from jaxviz.figures import grid, theme
from jaxviz.placement.devices import DeviceMesh


def draw_mesh_map(mesh: DeviceMesh, *, compact: bool = False) -> theme.Drawing:
    last = max((axis for axis, size in enumerate(mesh.axis_sizes) if size > 1), default=0)
    rows, columns = math.prod(mesh.axis_sizes[:last]), math.prod(mesh.axis_sizes[last:])
    processes = mesh.roster.hosts.reshape(mesh.axis_sizes)
    hosts = {int(process): number for number, process in enumerate(np.unique(processes))}
    facts = [f"Axes: {mesh}."]
    if len(hosts) > 1:
        crossing = [n for i, n in enumerate(mesh.axis_names) if np.diff(processes, axis=i).any()]
        facts.append(f"Colour shows the host. Crossing hosts: {', '.join(map(repr, crossing))}.")
    else:
        facts.append("Planned devices have no hosts." if mesh.planned else "All on one host.")

    def coordinates(row: int, column: int) -> list[str]:
        indices = np.unravel_index(row * columns + column, mesh.axis_sizes) if mesh.sizes else ()
        return [f"{name}={index}" for name, index in zip(mesh.axis_names, indices, strict=True)]

    def cell(row: int, column: int) -> grid.Cell:
        device = mesh.roster[row * columns + column]
        host = [] if mesh.planned else [f"host {device.process}"]
        text = str(device.id if mesh.planned or columns > (4 if compact else 12) else device)
        if len(hosts) > 1 and columns <= 4 and not compact:
            text += f" · {host[0]}"
        hover = [str(device), *host, ", ".join(coordinates(row, column))]
        return grid.Cell(hosts[device.process], text, hover)

    down = grid.Side(rows, 16 if compact else 32, lambda row: ", ".join(coordinates(row, 0)[:last]))
    across = grid.Side(
        columns, 8 if compact else 32, lambda c: "".join(coordinates(0, c)[last : last + 1])
    )
    lines = theme.heading(f"A mesh of {mesh.roster}", facts, 50 if compact else 120)
    return grid.draw_grid(lines, down, across, cell, compact)
