"""What moved between two placements."""

import numpy as np

from jaxviz.figures import table, theme
from jaxviz.figures.columns import Column, alike_columns, device_headers
from jaxviz.figures.device_map import fullest
from jaxviz.figures.table import Table
from jaxviz.placement import folding
from jaxviz.placement.devices import Roster
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.moves import Move, explicit_axes, moves
from jaxviz.placement.records import Placement
from jaxviz.text import count, size

# In the order of the outcome codes, after NEITHER.
OUTCOMES = {
    "same shard": theme.GREY,
    "another shard": theme.BLUE,
    "new here": theme.YELLOW,
    "freed": theme.PLUM,
}
_FILLS = [theme.EMPTY, *OUTCOMES.values()]


def diff_table(before: Placement, after: Placement, *, terse: bool = False) -> Table:
    devices, moved = moves(before, after)
    roster = Roster.of(devices)
    members = alike_columns(roster, {id(m.outcomes): m.outcomes for m in moved}.values())
    received = sum(map(_received, moved), np.zeros(len(devices), dtype=np.int64))
    totals = [int(received[indices].max()) for indices in members.values()]
    firsts = [indices[0] for indices in members.values()]
    columns = list(members) or [Column(None, "no device", "none")]

    weights = [(False, int(_received(move).max(initial=0))) for move in moved]
    rows = []
    for index in table.most_telling(weights, table.MOST_FOLDED_ROWS):
        move, nbytes = moved[index], weights[index][1]
        label = folding.label(move.paths)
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
        fills = [_FILLS[outcome] for outcome in move.outcomes[firsts]] or [theme.EMPTY]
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
