"""Leaves by devices: which shard each device holds, and how much that is."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

from jaxviz import limits
from jaxviz.checks.replication import is_split
from jaxviz.checks.report import Report
from jaxviz.checks.tree import check
from jaxviz.figures import table, theme
from jaxviz.figures.columns import MOST_DEVICES, Column, mesh_columns
from jaxviz.figures.layout import shard_colour, shard_numbers
from jaxviz.figures.table import FAULT, HEAVY, Header, Table
from jaxviz.figures.table_plot import draw_table
from jaxviz.placement.devices import PLANNED, Device, DeviceMesh
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, PARAMETER
from jaxviz.placement.rows import LeafRow, leaf_rows
from jaxviz.text import count, listed, size

KEY = {
    "whole array": theme.WHOLE,
    "large and replicated": theme.AMBER,
    "not in device memory": theme.PLUM,
    "misplaced or invalid": theme.ALERT,
}
_HEAVY_SHARE = 0.1  # Of the fullest device.
_ROWS_SEEN_AT_ONCE = 18
_MOST_UNFOLDED_COLUMNS = 1_024


def draw_device_map(
    placement: Placement,
    *,
    fold: bool = True,
    fold_columns: bool = True,
    only: str | None = None,
    by_size: bool = False,
) -> theme.Drawing:
    # A preview is judged by its plan's own check.
    faults = faults_by_path(Report() if placement.planned else check(placement))
    rows = leaf_rows(placement, faults, fold=fold, join_moments=fold, only=only)
    most = table.MOST_FOLDED_ROWS if fold else table.MOST_ROWS
    return draw_table(device_table(placement, rows, most, only, by_size, fold_columns))


def faults_by_path(report: Report) -> dict[str, str]:
    """The worst error or warning for each path."""
    faults = {}
    for finding in reversed(report.findings):
        if finding.severity != "note":
            faults.update(dict.fromkeys(finding.paths, f"{finding.code}: {finding.message}"))
    return faults


def fullest(placement: Placement) -> int:
    if len(placement.bytes_per_mesh) == 1:  # This spares a large plan a total for each device.
        return sum(placement.bytes_per_mesh.values())
    return max(placement.bytes_per_device.values(), default=0)


def device_table(
    placement: Placement,
    every_row: Sequence[LeafRow],
    most_rows: int,
    only: str | None,
    by_size: bool,
    fold_columns: bool = True,
    terse: bool = False,
) -> Table:
    if not fold_columns:
        limits.require(
            len(placement.roster), _MOST_UNFOLDED_COLUMNS, "columns", "Let devices fold."
        )
    tones = _tones(every_row, fullest(placement))
    weights = [(bool(tone), row.device_bytes) for row, tone in zip(every_row, tones, strict=True)]
    order = table.most_telling(weights, most_rows)
    if by_size:
        order.sort(key=lambda index: -every_row[index].device_bytes)
    if len(order) > _ROWS_SEEN_AT_ONCE:
        order.sort(key=lambda index: (not every_row[index].oddity, tones[index] != HEAVY))

    columns, headers = mesh_columns(placement, _main_mesh(placement), fold_columns)
    devices = [column.device for column in columns]
    totals = [_total(placement, device) for device in devices]
    if len(set(totals) - {None}) > 1:
        headers.insert(0, table.totals_header(totals, "held"))
    described = [_describe(column, total) for column, total in zip(columns, totals, strict=True)]
    if not columns or any(_is_off_device(every_row[index].info) for index in order):
        headers[-1] = Header(headers[-1].name, [*headers[-1].labels, "none"])
        described.append("no device")
    # Other rows step back, so that a fault outshines the shards' colours.
    is_muted = FAULT in tones
    terse = terse or any(len(every_row[index].info.place_text) > 30 for index in order)

    @cache
    def cells(info: LeafInfo, tone: str) -> tuple[list[str], list[str]]:
        fills, texts = _cells(info, tone, devices, is_muted)
        if len(described) > len(devices):
            fills.append(_fill(info, tone) if _is_off_device(info) else theme.CLEAR)
            texts.append("")
        return fills, texts

    rows = []
    for index in order:
        row, tone = every_row[index], tones[index]
        amount = "tied" if row.tied_to else size(row.shard_bytes) if row.info.holder else "–"
        facts = [amount, row.info.describe_place(terse=terse), row.info.type_text]
        fills, texts = cells(row.info, tone)
        words = (row.device_bytes, facts, _hover(row, tone), row.all_paths, tone)
        rows.append(table.Row(row.label, _remark(row), fills, texts, *words))
    used = {fill for row in rows for fill in row.fills}
    return Table(
        _title(placement),
        _facts(placement, every_row, len(rows), only, fold_columns),
        {name: colour for name, colour in KEY.items() if colour in used},
        _alerts(every_row, tones),
        headers,
        described,
        rows,
    )


def _main_mesh(placement: Placement) -> DeviceMesh | None:
    """The named mesh that holds the most leaves."""
    leaves: Counter[DeviceMesh] = Counter()
    for info, paths in placement.alike.items():
        if info.holder and info.holder.axis_names:
            leaves[info.holder] += len(paths)
    return max(leaves, key=leaves.__getitem__, default=None)


def _position(mesh: DeviceMesh, device: Device | None) -> int | None:
    if device is None:
        return None
    if mesh.planned:
        return device.id if device.platform == PLANNED and device.id < mesh.size else None
    return mesh.positions.get(device)


def _total(placement: Placement, device: Device | None) -> int | None:
    held = placement.bytes_per_mesh.items()
    return device and sum(nbytes for mesh, nbytes in held if _position(mesh, device) is not None)


def _describe(column: Column, total: int | None) -> str:
    if total is None:
        return column.description
    return f"{column.description}: {size(total)} ({total:,} bytes)"


def _is_off_device(info: LeafInfo) -> bool:
    return info.status not in ("placed", "invalid")


def _tones(rows: Sequence[LeafRow], most_held: int) -> list[str]:
    """Where nothing but the batch is split, replication is the plan and deserves no mark."""
    splits_state = any(is_split(row.info) and row.role == PARAMETER for row in rows)
    tones = []
    for row in rows:
        is_replicated = row.info.replicas > 1 and not is_split(row.info)
        is_large = splits_state and row.device_bytes >= _HEAVY_SHARE * most_held > 0
        if row.oddity.startswith("large-replicated"):
            tones.append(HEAVY)
        elif row.oddity or row.info.status in ("invalid", "deleted"):
            tones.append(FAULT)
        else:
            tones.append(HEAVY if is_replicated and is_large else "")
    return tones


def _fill(info: LeafInfo, tone: str) -> str:
    """The one colour of a row that does not show its shards' own."""
    if tone:
        return table.TONE_COLOURS[tone]
    return theme.WHOLE if info.holder and info.memory == "device" else theme.PLUM


def _cells(
    info: LeafInfo, tone: str, devices: Sequence[Device | None], is_muted: bool
) -> tuple[list[str], list[str]]:
    fills, texts = [theme.CLEAR] * len(devices), [""] * len(devices)
    if info.holder is None:
        if info.status == "invalid":
            fills = [theme.ALERT if device else theme.CLEAR for device in devices]
        return fills, texts
    positions = {n: _position(info.holder, device) for n, device in enumerate(devices)}
    held = {column: position for column, position in positions.items() if position is not None}
    for column, number in zip(held, shard_numbers(info, list(held.values())), strict=True):
        fills[column] = _fill(info, tone)
        if is_split(info):
            texts[column] = str(number)
            if fills[column] == theme.WHOLE:
                colour = shard_colour(info, number)
                fills[column] = theme.muted(colour) if is_muted else colour
    return fills, texts


def _remark(row: LeafRow) -> str:
    words = []
    if len(row.paths) > 1:
        words.append(f"×{len(row.paths):,}")
    if row.moments:
        words.append("+" + theme.clip(",".join(row.moment_names), 16))
    if row.role == INPUT:
        words.append("(input)")
    return " ".join(words)


def _hover(row: LeafRow, tone: str) -> list[str]:
    info, name = row.info, theme.clip(row.paths[0], 100)
    if len(row.paths) > 1:
        name += f" and {len(row.paths) - 1:,} more"
    if row.moments:
        name += f", with {count(len(row.moments), 'moment')}"
    place = theme.clip(info.place_text, 80)
    lines = [name, f"{row.role}, {info.type_text}, {size(info.nbytes)} whole, {place}"]
    remarks = [row.oddity, info.note]
    if info.holder:
        shards = f"{count(math.prod(info.shard_counts), 'shard')} of {info.shard_shape}"
        copies = f"{info.replicas:,} replicas of each" if info.replicas > 1 else "no replicas"
        remarks.append(f"{shards}, {size(info.shard_bytes)} each; {copies}.")
    if row.tied_to:
        remarks.append(f"The same array as {row.tied_to}; counted once.")
    if tone == HEAVY and not row.oddity:
        remarks.append(f"It takes over {_HEAVY_SHARE:.0%} of a device's total.")
    return lines + [theme.clip(remark, 120) for remark in dict.fromkeys(remarks) if remark]


def _title(placement: Placement) -> str:
    title = f"{count(len(placement), 'leaf')} on {placement.roster}"
    if not placement.bytes_per_mesh:
        return f"{title}: {size(placement.whole_bytes)} in all"
    is_even = len(placement.bytes_per_mesh) == 1 or len({*placement.bytes_per_device.values()}) == 1
    return f"{title}: {'' if is_even else 'at most '}{size(fullest(placement))} per device"


def _facts(
    placement: Placement, rows: Sequence[LeafRow], drawn: int, only: str | None, is_folded: bool
) -> list[str]:
    """First what the tree is on, then how to read the table."""
    about, reading = [], []
    meshes = list(dict.fromkeys(str(m) for m in placement.bytes_per_mesh if m.axis_names))
    if len(meshes) == 1:
        about.append(f"Mesh: {meshes[0]}.")
    elif meshes:
        about.append(f"Meshes: {listed([f'[{mesh}]' for mesh in meshes], 2)}.")
    if placement.planned:
        about.append("A preview: nothing has been placed.")
    elif any(info.abstract for info in placement.alike):
        about.append("Abstract leaves: sizes are computed, not allocated.")
    if only and only.strip():
        matched = count(sum(len(row.all_paths) for row in rows), "leaf")
        reading.append(f"Showing {matched} under {only.strip()!r}; totals count all.")
    if hidden := len(rows) - drawn:
        reading.append(f"{count(hidden, 'smaller row')} not drawn but counted; filter to see them.")
    if any(is_split(row.info) for row in rows):
        reading.append("A cell is the shard that its device holds; equal numbers are replicas.")
    if is_folded and meshes and len(placement.roster) > MOST_DEVICES:
        reading.append("Columns step along one axis at a time.")
    return [" ".join(about), " ".join(reading)]


def _alerts(rows: Sequence[LeafRow], tones: Sequence[str]) -> list[str]:
    odd, invalid, alerts = [], 0, []
    for row, tone in zip(rows, tones, strict=True):
        if row.info.status == "invalid":
            invalid += len(row.all_paths)
        elif tone == FAULT:
            odd.append(row.label)
    if odd:
        alerts.append(f"▲ Out of place: {listed(odd, 2)}")
    if invalid:
        alerts.append(f"▲ {count(invalid, 'leaf')} cannot be placed; totals leave that out.")
    return alerts
