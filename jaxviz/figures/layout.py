"""Which devices hold which shard of an array, and the device grid of a mesh.

An array's last dimension runs across. All the others run down, nested in their own order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxviz.figures import charts, theme
from jaxviz.hardware.accelerators import Hardware
from jaxviz.hardware.links import crossing, hosts_of
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Leaf
from jaxviz.placement.specs import LeafInfo
from jaxviz.text import count, ranges, size

_MOST_NAMED_DEVICES = 16  # A compact figure of more has no room for their ids.
_PANEL_GAP = 0.09  # Between arrays side by side, as a share of the width: room for row labels.
_PANEL_HEIGHT = 176


def draw_layout(
    leaf: Leaf, *, view: str = "tiles", most: int = 32, compact: bool = False
) -> theme.Drawing:
    """A cell for each shard, or a panel for each device. `compact` is for the explorer's side."""
    if view not in ("tiles", "devices"):
        raise ValueError(f"There is no view {view!r}. Use 'tiles' or 'devices'.")
    if not 3 <= most <= 256:
        raise ValueError(f"max_tiles is {most}. Use a number from 3 to 256.")
    info = leaf.info
    if compact:  # The explorer names the leaf and its spec above the figure.
        lines = theme.heading("", _facts(info, compact=True), 41)
    else:
        lines = theme.heading(
            f"{leaf.path}  {info.type_text}  {info.place_text}", _facts(info), 120
        )
    if info.holder is None:
        whole = charts.Side(1, 1, lambda _: "")
        nowhere = "cannot be placed" if info.status == "invalid" else "on no device"
        cell = charts.Cell(None, nowhere, [nowhere])
        return charts.draw_grid(lines, whole, whole, lambda *_: cell, compact)
    draw = _draw_shards if view == "tiles" else _draw_devices
    return draw(info, info.holder, lines, most, compact)


def _facts(info: LeafInfo, compact: bool = False) -> list[str]:
    if info.holder is None:
        return [info.note]
    splits = []
    for dimension, entry in enumerate(info.entries):
        if entry is not None:
            splits.append(f"dim {dimension} in {info.shard_counts[dimension]:,} over {entry!r}")
    copies = "No replicas."
    if info.replicas > 1:
        along = ", ".join(map(repr, info.replica_axes))
        copies = f"{info.replicas:,} replicas of each, along {along}."
    if info.unreduced:
        copies += f" Devices along {', '.join(map(repr, info.unreduced))} hold partial sums."
    shards = count(math.prod(info.shard_counts), "shard")
    facts = [f"{shards} of {info.shard_shape}, {size(info.shard_bytes)} each. {copies}"]
    if not compact:
        how = f"Split {'; '.join(splits)}" if splits else "Not split"
        facts.append(f"{how}, on {info.holder.roster}.")
    return [*facts, info.note]


def _spans(info: LeafInfo, tile: Sequence[int]) -> list[str]:
    """The slice that a shard covers in each dimension, such as "0:4"."""
    return [
        f"{number * length}:{(number + 1) * length}"
        for number, length in zip(tile, info.shard_shape, strict=True)
    ]


def shard_numbers(info: LeafInfo, positions: Sequence[int] | np.ndarray) -> np.ndarray:
    """The row-major number of the shard at each mesh position."""
    strides = [math.prod(info.shard_counts[d + 1 :]) for d in range(len(info.shape))]
    return info.shards_at(np.asarray(positions, np.int64)) @ np.array(strides, dtype=np.int64)


def shard_colour(info: LeafInfo, number: int) -> str:
    _, columns = _grid_shape(info)
    return theme.TILE_COLOURS[_colour(*divmod(number, columns), columns) % len(theme.TILE_COLOURS)]


def _grid_shape(info: LeafInfo) -> tuple[int, int]:
    return math.prod(info.shard_counts[:-1]), math.prod(info.shard_counts[-1:])


def _colour(row: int, column: int, columns: int) -> int:
    """Each shard's own colour while they last; after that, never its neighbour's."""
    stride = columns + 3 if columns % len(theme.TILE_COLOURS) == 0 else columns
    return row * stride + column


def _draw_shards(
    info: LeafInfo,
    mesh: DeviceMesh,
    lines: list[str],
    most: int,
    compact: bool,
    bare: bool = False,
    marked: Sequence[int] = (),
) -> theme.Drawing:
    """A cell for each shard, which names the devices that hold it."""
    rows, columns = _grid_shape(info)
    numbers = shard_numbers(info, np.arange(mesh.size))
    holders = np.argsort(numbers, kind="stable").reshape(rows, columns, -1)
    platform = mesh.roster[0].platform
    is_crowded = compact and mesh.size > _MOST_NAMED_DEVICES
    if compact and not bare:
        naming = "Numbered as in the map." if is_crowded else "Each names the devices that hold it."
        lines = [*lines, naming]

    def spans(row: int, column: int) -> list[str]:
        tile = np.unravel_index(row * columns + column, info.shard_counts) if info.shape else ()
        return _spans(info, list(map(int, tile)))

    def cell(row: int, column: int) -> charts.Cell:
        ids = mesh.roster.ids[holders[row, column]]
        prefix = f"{platform}:" if len(ids) == 1 else f"{platform} "
        roomy = not (bare or compact) and columns <= 4
        text = (prefix if roomy else "") + ranges(ids, max(2, (8 if compact else 24) // columns))
        if is_crowded:
            text = str(row * columns + column)
        if any(position in holders[row, column] for position in marked):
            text += " ✗"
        hover = [f"[{', '.join(spans(row, column))}]", prefix + ranges(ids, 16)]
        return charts.Cell(_colour(row, column, columns), text, hover)

    down = charts.Side(rows, most, lambda row: ", ".join(spans(row, 0)[:-1]))
    most_across = (6 if is_crowded else 8) if compact else most
    across = charts.Side(columns, most_across, lambda c: "".join(spans(0, c)[-1:]))
    if len(info.shape) > 2:
        lines = [*lines, f"Down: dims 0–{len(info.shape) - 2}, nested. Across: the last dim."]
    return charts.draw_grid(lines, down, across, cell, compact)


def _draw_devices(
    info: LeafInfo, mesh: DeviceMesh, lines: list[str], most: int, compact: bool
) -> theme.Drawing:
    """A small picture of the whole array for each device, with its shard filled in."""
    positions = np.arange(min(mesh.size, most))
    if len(positions) < mesh.size:
        lines = [*lines, f"The first {len(positions)} of {mesh.size:,} devices."]
    rows, columns = _grid_shape(info)
    per_row = min(len(positions), 2 if compact else 4)
    panel_rows = math.ceil(len(positions) / per_row)
    # Each panel fills a unit square but for a margin; the label goes in the top one.
    side, top = 0.05, 0.36
    width, height = 1 - 2 * side, 0.96 - top
    shapes, labels = [], []
    tiles = zip(info.shards_at(positions), shard_numbers(info, positions), strict=True)
    for position, (tile, number) in enumerate(tiles):
        y, x = divmod(position, per_row)
        row, column = divmod(int(number), columns)
        colour = shard_colour(info, number)
        across = [x + side + width * (column + end) / columns for end in (0, 1)]
        down = [y + top + height * (row + end) / rows for end in (0, 1)]
        shapes.append(theme.box(across, down, fillcolor=colour, line={"color": colour, "width": 1}))
        device = theme.escape(str(mesh.roster[position]))
        index = theme.clip(", ".join(_spans(info, tile.tolist())), 26 if compact else 36)
        labels.append(
            theme.note(f"<b>{device}</b><br>[{index}]", x + 0.5, y + top, yanchor="bottom")
        )
    # The whole arrays are the even cells of one heatmap, and the gaps between them the odd ones.
    codes: list[list[int | None]] = [[None] * (2 * per_row - 1) for _ in range(2 * panel_rows - 1)]
    for position in range(len(positions)):
        codes[2 * (position // per_row)][2 * (position % per_row)] = 0
    outlines = theme.heatmap(
        codes,
        [theme.faded(theme.GREY)],
        x=[x + edge for x in range(per_row) for edge in (side, side + width)],
        y=[y + edge for y in range(panel_rows) for edge in (top, top + height)],
        xgap=0,
        ygap=0,
        hoverinfo="skip",
    )
    panel_height = 88 if compact else 120
    frame = theme.base_frame(
        lines, panel_height * panel_rows, t=theme.heading_height(lines), b=4, l=0, r=0
    )
    axes = {"xaxis": theme.axis((0, per_row)), "yaxis": theme.axis((panel_rows, 0))}
    return {"data": [outlines], "layout": frame | axes | {"shapes": shapes, "annotations": labels}}


class ArrayPanel(NamedTuple):
    """One array and its heading. The shards at the `marked` mesh positions get a cross."""

    leaf: Leaf
    title: str
    fact: str = ""
    marked: Sequence[int] = ()


def draw_side_by_side(panels: Sequence[ArrayPanel], caption: str, title: str = "") -> theme.Drawing:
    """The shards of a few arrays in a row, each under a heading of the caller's choice.

    It writes no spec or size of its own, so that a picture can pose a question.
    """
    # A lone panel keeps its half, so that it stays put when a second one joins it.
    slots = max(2, len(panels))
    step = (1 + _PANEL_GAP) / slots
    headings = [theme.heading(panel.title, [panel.fact], 120 // slots) for panel in panels]
    lines = theme.heading(title, [caption], 120)
    top = theme.heading_height([*lines, *max(headings, key=len)])
    drawings = [_draw_bare(panel.leaf, panel.marked) for panel in panels]
    margins = [drawing["layout"]["margin"] for drawing in drawings]
    bottom, left = max(40, *(margin["b"] for margin in margins)), max(50, margins[0]["l"])
    frame = theme.base_frame(lines, _PANEL_HEIGHT, t=top, b=bottom, l=left, r=6)
    frame["annotations"] = []
    data = []
    for index, (drawing, heading) in enumerate(zip(drawings, headings, strict=True)):
        own, suffix = drawing["layout"], str(index + 1) if index else ""
        x, y = f"x{suffix}", f"y{suffix}"
        domain = [index * step, min(1, (index + 1) * step - _PANEL_GAP)]
        data += [trace | {"xaxis": x, "yaxis": y} for trace in drawing["data"]]
        frame[f"xaxis{suffix}"] = own["xaxis"] | {"domain": domain, "anchor": y}
        frame[f"yaxis{suffix}"] = own["yaxis"] | {"anchor": x}
        place = {"x": domain[0], "y": 1, "xref": "paper", "yref": "paper"}
        anchors = {"xanchor": "left", "yanchor": "bottom", "align": "left", "showarrow": False}
        frame["annotations"].append({"text": "<br>".join(heading), **place, **anchors})
    return {"data": data, "layout": frame}


def _draw_bare(leaf: Leaf, marked: Sequence[int]) -> theme.Drawing:
    """Shards with device ids alone. Those at the `marked` mesh positions get a cross."""
    info = leaf.info
    if info.holder is None:
        return draw_layout(leaf, compact=True)
    return _draw_shards(info, info.holder, [], 8, compact=True, bare=True, marked=marked)


def draw_mesh_map(
    mesh: DeviceMesh, hardware: Hardware | None = None, *, compact: bool = False
) -> theme.Drawing:
    """The last axis that has several devices runs across, and those before it run down."""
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

    def cell(row: int, column: int) -> charts.Cell:
        device = mesh.roster[row * columns + column]
        process = int(processes.flat[row * columns + column])
        host = [f"host {process}"] if has_hosts else []
        text = str(device.id if mesh.planned or columns > (4 if compact else 12) else device)
        if len(hosts) > 1 and columns <= 4 and not compact:
            text += f" · {host[0]}"
        hover = [str(device), *host, ", ".join(coordinates(row, column))]
        return charts.Cell(hosts[process], text, hover)

    down = charts.Side(
        rows, 16 if compact else 32, lambda row: ", ".join(coordinates(row, 0)[:last])
    )
    across = charts.Side(
        columns, 8 if compact else 32, lambda c: "".join(coordinates(0, c)[last : last + 1])
    )
    lines = theme.heading(f"A mesh of {mesh.roster}", facts, 50 if compact else 120)
    return charts.draw_grid(lines, down, across, cell, compact)
