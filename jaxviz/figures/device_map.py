"""Leaves by devices: which shard each device holds, and what moved between two placements."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from jaxviz import limits
from jaxviz.checks.report import Report
from jaxviz.checks.tree import check
from jaxviz.figures import table, theme
from jaxviz.figures.layout import shard_colour, shard_numbers
from jaxviz.figures.table import (
    FAULT,
    HEAVY,
    MOST_DEVICES,
    Column,
    Header,
    Table,
    alike_columns,
    device_headers,
    draw_table,
    mesh_columns,
)
from jaxviz.placement import patterns, pmap
from jaxviz.placement.devices import PLANNED, Device, DeviceMesh, Roster
from jaxviz.placement.records import Placement
from jaxviz.placement.roles import INPUT, PARAMETER
from jaxviz.placement.rows import LeafRow, Move, explicit_axes, leaf_rows, moves
from jaxviz.placement.specs import LeafInfo
from jaxviz.text import count, listed, size

KEY = {
    "whole array": theme.WHOLE,
    "large and replicated": theme.AMBER,
    "not in device memory": theme.PLUM,
    "misplaced or invalid": theme.ALERT,
}
# What a move does to a device. In the order of the codes of `Move.outcomes`, after NEITHER.
OUTCOMES = {
    "same shard": theme.GREY,
    "another shard": theme.BLUE,
    "new here": theme.YELLOW,
    "freed": theme.PLUM,
}
_OUTCOME_FILLS = [theme.EMPTY, *OUTCOMES.values()]

# These are chosen.
_HEAVY_SHARE = 0.1  # A replicated row is marked from this share of the fullest device.
_ROWS_SEEN_AT_ONCE = 18  # In a longer map, marked rows go first, so that none is scrolled away.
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
    """The bytes on the device that holds the most."""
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
    """At most `most_rows` of the rows. `only` is the filter that chose them, for the heading."""
    if not fold_columns:
        limits.require(
            len(placement.roster), _MOST_UNFOLDED_COLUMNS, "columns", "Let devices fold."
        )
    tones = _tones(every_row, fullest(placement))
    order = _row_order(every_row, tones, most_rows, by_size)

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
    def cells(info: LeafInfo, is_split: bool, tone: str) -> tuple[list[str], list[str]]:
        fills, texts = _cells(info, is_split, tone, devices, is_muted)
        if len(described) > len(devices):
            fills.append(_fill(info, tone) if _is_off_device(info) else theme.CLEAR)
            texts.append("")
        return fills, texts

    rows = []
    for index in order:
        row, tone = every_row[index], tones[index]
        place = pmap.PLACE_TEXT if row.is_pmap_replica else row.info.describe_place(terse=terse)
        fills, texts = cells(row.info, row.is_split, tone)
        rows.append(
            table.Row(
                label=row.label,
                remark=_remark(row),
                fills=fills,
                texts=texts,
                nbytes=row.device_bytes,
                facts=[_shard_size(row), place, row.info.type_text],
                hover=_hover(row, tone),
                paths=row.all_paths,
                tone=tone,
            )
        )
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


def _row_order(
    rows: Sequence[LeafRow], tones: Sequence[str], most_rows: int, by_size: bool
) -> list[int]:
    """The indices of the rows to draw, from top to bottom."""
    weights = [(bool(tone), row.device_bytes) for row, tone in zip(rows, tones, strict=True)]
    order = table.heaviest(weights, most_rows)
    if by_size:
        order.sort(key=lambda index: -rows[index].device_bytes)
    if len(order) > _ROWS_SEEN_AT_ONCE:
        order.sort(key=lambda index: (not rows[index].oddity, tones[index] != HEAVY))
    return order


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
    """The bytes on a column's device. None for a column that marks a gap."""
    if device is None:
        return None
    held = placement.bytes_per_mesh.items()
    return sum(nbytes for mesh, nbytes in held if _position(mesh, device) is not None)


def _describe(column: Column, total: int | None) -> str:
    if total is None:
        return column.description
    return f"{column.description}: {size(total)} ({total:,} bytes)"


def _is_off_device(info: LeafInfo) -> bool:
    return info.status not in ("placed", "invalid")


def _tones(rows: Sequence[LeafRow], most_held: int) -> list[str]:
    """Where nothing but the batch is split, replication is the plan and deserves no mark."""
    splits_state = any(row.is_split and row.role == PARAMETER for row in rows)
    tones = []
    for row in rows:
        is_replicated = row.info.replicas > 1 and not row.info.is_split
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
    info: LeafInfo, is_split: bool, tone: str, devices: Sequence[Device | None], is_muted: bool
) -> tuple[list[str], list[str]]:
    """The colour and the shard number of each device's cell in one row."""
    fills, texts = [theme.CLEAR] * len(devices), [""] * len(devices)
    if info.holder is None:
        if info.status == "invalid":
            fills = [theme.ALERT if device else theme.CLEAR for device in devices]
        return fills, texts
    positions = {n: _position(info.holder, device) for n, device in enumerate(devices)}
    held = {column: position for column, position in positions.items() if position is not None}
    for column, number in zip(held, shard_numbers(info, list(held.values())), strict=True):
        fills[column] = _fill(info, tone)
        if is_split:
            texts[column] = str(number)
            if fills[column] == theme.WHOLE:
                colour = shard_colour(info, number)
                fills[column] = theme.muted(colour) if is_muted else colour
    return fills, texts


def _shard_size(row: LeafRow) -> str:
    if row.tied_to:
        return "tied"
    return size(row.shard_bytes) if row.info.holder else "–"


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
    if row.is_pmap_replica:
        remarks.append(
            f"Its leading axis holds {info.shape[0]:,} copies for pmap, {size(info.shard_bytes)} "
            "each. jv.check_replicas compares them."
        )
    elif info.holder:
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
    if any(row.is_split for row in rows):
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


def diff_table(before: Placement, after: Placement, *, terse: bool = False) -> Table:
    """A row for each group of leaves that moved, with the bytes that a device must receive."""
    devices, moved = moves(before, after)
    roster = Roster.of(devices)
    members = alike_columns(roster, {id(m.outcomes): m.outcomes for m in moved}.values())
    received = sum(map(_received, moved), np.zeros(len(devices), dtype=np.int64))
    totals = [int(received[indices].max()) for indices in members.values()]
    firsts = [indices[0] for indices in members.values()]
    columns = list(members) or [Column(None, "no device", "none")]

    weights = [(False, int(_received(move).max(initial=0))) for move in moved]
    rows = []
    for index in table.heaviest(weights, table.MOST_FOLDED_ROWS):
        move, nbytes = moved[index], weights[index][1]
        label = patterns.folded_glob(move.paths)
        was, now = _place(move.before, move.after), _place(move.after, move.before)
        facts = [size(nbytes), was, f"→ {now}"]
        if terse and move.after:
            facts[1:] = [f"→ {move.after.describe_place(terse=True)}"]
        held = [size(side.shard_bytes if side else 0) for side in (move.before, move.after)]
        hover = [
            f"{theme.clip(label, 100)} ({count(len(move.paths), 'leaf')})",
            f"{was} → {now}",
            f"A leaf takes {held[0]} → {held[1]} on each device that holds it.",
        ]
        fills = [_OUTCOME_FILLS[outcome] for outcome in move.outcomes[firsts]] or [theme.EMPTY]
        rows.append(
            table.Row(label, "", fills, [""] * len(fills), nbytes, facts, hover, move.paths)
        )

    changed = sum(len(move.paths) for move in moved)
    leaves = count(len({*before.paths, *after.paths}), "leaf")
    title = f"Moved: {changed:,} of {leaves}" if moved else f"Nothing moved among {leaves}"
    facts = [
        f"From {before.roster} to {after.roster}. "
        f"Fullest device: {size(fullest(before))} → {size(fullest(after))}.",
        "Sizes are the least that a device must receive, computed from the shards.",
    ]
    if before.planned != after.planned:
        facts.append("A planned device is taken to be the real one with its number.")
    if len(rows) < len(moved):
        facts.append(f"{count(len(moved) - len(rows), 'smaller row')} not drawn but counted.")
    headers = [table.totals_header(totals, "to receive"), *device_headers(columns, roster)]
    described = [
        f"{c.description}: {n:,} bytes" for c, n in zip(columns, totals or [0], strict=True)
    ]
    return Table(title, facts, OUTCOMES, [], headers, described, rows)


def _received(move: Move) -> np.ndarray:
    """The bytes that each device receives. A tied leaf is counted with the one it is tied to."""
    return move.received * (0 if move.tied else len(move.paths))


def _place(info: LeafInfo | None, other: LeafInfo | None) -> str:
    """The spec, with the type and the axis types where the other side's differ."""
    if info is None:
        return "absent"
    text = info.place_text
    if other and other.type_text != info.type_text:
        text = f"{info.type_text} {text}"
    if other and info.spec is not None and explicit_axes(info) != explicit_axes(other):
        text += f", Explicit {', '.join(explicit_axes(info))}" if explicit_axes(info) else ", Auto"
    return text
