"""Leaves by devices: who holds what, and how much."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from jaxviz import limits
from jaxviz.checks.tree import check
from jaxviz.figures import table, theme
from jaxviz.figures.columns import Column, fold_devices
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Placement
from jaxviz.placement.rows import LeafRow, leaf_rows
from jaxviz.text import count, listed, size

KINDS = {
    "sharded": theme.BLUE,
    "partly replicated": theme.TEAL,
    "replicated": theme.YELLOW,
    "one device": theme.PLUM,
    "not in device memory": theme.GREY,
    "cannot be placed": theme.ALERT,
}
_COLOURS = [*KINDS.values(), *map(theme.faded, KINDS.values()), theme.EMPTY]
_SMALL_SHARE = 0.01
_ROWS_SEEN_AT_ONCE = 24
_MOST_UNFOLDED_COLUMNS = 1_024


def draw_device_map(
    placement: Placement,
    *,
    fold: bool = True,
    fold_columns: bool = True,
    only: str | None = None,
    compact: bool = False,
    selected: str | None = None,
) -> tuple[theme.Drawing, list[LeafRow]]:
    """The drawing, and the rows in the order drawn. `selected` is a path to outline."""
    devices = placement.roster
    if not fold_columns:
        limits.require(len(devices), _MOST_UNFOLDED_COLUMNS, "columns", "Let devices fold.")
    every_row = leaf_rows(placement, _faults(placement), fold=fold, only=only)
    weights = [(bool(r.oddity) or r.info.status == "invalid", r.device_bytes) for r in every_row]
    most = table.MOST_FOLDED_ROWS if fold else table.MOST_ROWS
    rows = [every_row[index] for index in table.most_telling(weights, most)]
    if len(rows) > _ROWS_SEEN_AT_ONCE:
        rows.sort(key=lambda row: not row.oddity)

    holds = {mesh: _membership(placement, mesh) for mesh in placement.bytes_per_mesh}
    columns = fold_devices(devices, holds.values(), fold_columns)
    firsts = [column.members[0] for column in columns]
    held = {mesh: members[firsts] for mesh, members in holds.items()}
    per_mesh = placement.bytes_per_mesh.items()
    totals = [sum(n for mesh, n in per_mesh if held[mesh][i]) for i in range(len(columns))]
    has_spare = not columns or any(_is_off_device(row.info) for row in rows)
    if has_spare:
        columns.append(Column(np.array([]), "none", "", "no device"))
    is_terse = compact or any(len(row.info.place_text) > 30 for row in rows)
    describe_mesh = cache(lambda mesh: str(mesh.roster))

    def drawn(row: LeafRow) -> table.Row:
        info, kind = row.info, _kind(row.info)
        small = row.device_bytes < _SMALL_SHARE * max(totals, default=0)
        code = list(KINDS).index(kind) + len(KINDS) * (
            small and bool(info.holder) and not row.oddity
        )
        filled = (
            list(held[info.holder]) if info.holder else [not _is_off_device(info)] * len(totals)
        )
        filled += [info.holder is None] * has_spare
        nbytes = row.device_bytes if info.memory == "device" else len(row.paths) * info.shard_bytes
        amount = "tied" if row.tied_to else size(nbytes) if info.holder else "–"
        times = f"{len(row.paths):,} × " * (len(row.paths) > 1)
        where = describe_mesh(info.holder) if info.holder else ""
        return table.Row(
            row.label,
            [code if is_filled else len(_COLOURS) - 1 for is_filled in filled],
            [
                amount,
                info.describe_place(terse=is_terse),
                *[times + info.type_text] * (not compact),
            ],
            _hover(row, kind, where),
            row.device_bytes,
            KINDS[kind],
            bool(row.oddity) or info.status == "invalid",
        )

    lines = _heading(placement, every_row, rows, totals, only, 84 if compact else 120)
    chosen = next((i for i, row in enumerate(rows) if selected in row.paths), None)
    drawing = table.draw_table(
        lines, list(map(drawn, rows)), columns, _COLOURS, totals, "per device", chosen
    )
    return drawing, rows


def _faults(placement: Placement) -> dict[str, str]:
    """The worst finding for each path. A preview is judged by its plan's own check instead."""
    findings = () if placement.planned else check(placement).findings
    serious = [finding for finding in findings if finding.severity != "note"]
    return {path: f"{f.code}: {f.message}" for f in reversed(serious) for path in f.paths}


def _membership(placement: Placement, mesh: DeviceMesh) -> np.ndarray:
    if mesh.size == len(placement.roster):
        return np.ones(mesh.size, dtype=bool)
    members = np.zeros(len(placement.roster), dtype=bool)
    members[[placement.positions[device] for device in mesh.devices]] = True
    return members


def _is_off_device(info: LeafInfo) -> bool:
    return info.status not in ("placed", "invalid")


def _kind(info: LeafInfo) -> str:
    if info.status in ("invalid", "deleted"):
        return "cannot be placed"
    if info.holder is None or info.memory != "device":
        return "not in device memory"
    if info.holder.size == 1:
        return "one device"
    if info.replicas == 1:
        return "sharded"
    return "replicated" if info.replicas == info.holder.size else "partly replicated"


def _hover(row: LeafRow, kind: str, where: str) -> list[str]:
    info = row.info
    lines = [
        theme.clip(row.paths[0], 100) + f" and {len(row.paths) - 1:,} more" * (len(row.paths) > 1),
        f"{info.type_text}, {size(info.nbytes)} a leaf; {theme.clip(info.place_text, 80)}",
    ]
    if info.holder:
        lines.append(f"{kind} on {where}: shards of {info.shard_shape}, {size(info.shard_bytes)}")
    tie = row.tied_to and f"The same array as {row.tied_to}; counted once."
    return lines + [theme.clip(x, 120) for x in dict.fromkeys([info.note, row.oddity, tie]) if x]


def _heading(
    placement: Placement,
    every_row: Sequence[LeafRow],
    rows: Sequence[LeafRow],
    totals: Sequence[int],
    only: str | None,
    width: int,
) -> list[str]:
    title = f"{count(len(placement), 'leaf')} on {placement.roster}"
    if totals:
        title += f": {'at most ' * (len(set(totals)) > 1)}{size(max(totals))} per device"
    else:
        title += f": {size(placement.whole_bytes)} in all"
    meshes = list(dict.fromkeys(str(m) for m in placement.bytes_per_mesh if m.axis_names))
    facts = (
        [f"Mesh: {listed([f'[{m}]' for m in meshes], 2) if meshes[1:] else meshes[0]}."]
        if meshes
        else []
    )
    if placement.planned:
        facts.append("A preview: nothing has been placed.")
    elif any(row.info.abstract for row in every_row):
        facts.append("Abstract leaves: sizes are computed, not allocated.")
    if only and only.strip():
        matched = sum(len(row.paths) for row in every_row)
        facts.append(f"Showing {count(matched, 'leaf')} under {only.strip()!r}; totals count all.")
    if hidden := len(every_row) - len(rows):
        facts.append(f"{count(hidden, 'smaller row')} not drawn but counted; filter to see them.")
    lines = theme.heading(title, [" ".join(facts)], width)
    present = {_kind(row.info) for row in rows}
    key = theme.legend({kind: colour for kind, colour in KINDS.items() if kind in present})
    if any(r.info.holder and r.device_bytes < _SMALL_SHARE * max(totals) for r in rows):
        key += "   (faint: under 1%)"
    odd = [row for row in every_row if row.oddity and row.info.status != "invalid"]
    invalid = sum(len(row.paths) for row in every_row if row.info.status == "invalid")
    alerts = [
        odd and f"▲ Out of place: {listed([row.label for row in odd], 2)}",
        invalid and f"▲ {count(invalid, 'leaf')} cannot be placed; totals leave that out.",
    ]
    marked = (line for alert in alerts if alert for line in theme.wrapped(alert, width - 6))
    return [*lines, key, *(theme.coloured(f"<b>{line}</b>", theme.ALERT) for line in marked)]
