"""What moved between two placements."""

import numpy as np

from jaxviz.figures import table, theme
from jaxviz.figures.columns import Column, fold_devices
from jaxviz.placement import folding
from jaxviz.placement.devices import Roster
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.moves import Move, moves
from jaxviz.placement.records import Placement
from jaxviz.text import count, size

# In the order of the outcome codes, after NEITHER.
OUTCOMES = {
    "same shard": theme.GREY,
    "another shard": theme.BLUE,
    "new here": theme.YELLOW,
    "freed": theme.PLUM,
}


def draw_diff(
    before: Placement, after: Placement, *, compact: bool = False
) -> tuple[theme.Drawing, list[str]]:
    """The drawing, and the first path of each row."""
    devices, moved = moves(before, after)
    outcomes = {id(move.outcomes): move.outcomes for move in moved}
    columns = fold_devices(Roster.of(devices), outcomes.values(), fold=True)
    firsts = [column.members[0] for column in columns]
    received = sum(map(_received, moved), np.zeros(len(devices), dtype=np.int64))
    totals = [int(received[column.members].max()) for column in columns]
    weights = [(False, int(_received(move).max(initial=0))) for move in moved]
    rows = []
    drawn = table.most_telling(weights, table.MOST_FOLDED_ROWS)
    for index in drawn:
        move, nbytes = moved[index], weights[index][1]
        label = folding.label(move.paths)
        was, now = _place(move.before, move.after), _place(move.after, move.before)
        facts = [size(nbytes), was, f"→ {now}"]
        if compact and move.after:
            facts[1:] = [f"→ {move.after.describe_place(terse=True)}"]
        hover = [
            f"{theme.clip(label, 100)} ({count(len(move.paths), 'leaf')})",
            f"{was} → {now}",
            f"a leaf takes {_held(move.before)} → {_held(move.after)} on each device that holds it",
        ]
        codes = move.outcomes[firsts].tolist() or [0]
        rows.append(table.Row(label, codes, facts, hover, nbytes, theme.GREY))

    changed = sum(len(move.paths) for move in moved)
    leaves = count(len({*before.paths, *after.paths}), "leaf")
    title = f"Moved: {changed:,} of {leaves}" if moved else f"Nothing moved among {leaves}"
    fullest = [size(max(side.bytes_per_device.values(), default=0)) for side in (before, after)]
    facts = [
        f"From {before.roster} to {after.roster}. Fullest device: {fullest[0]} → {fullest[1]}.",
        "Sizes are the least that a device must receive, computed from the shards.",
    ]
    if before.planned != after.planned:
        facts.append("A planned device is taken to be the real one with its number.")
    if len(rows) < len(moved):
        facts.append(f"{count(len(moved) - len(rows), 'smaller row')} not drawn but counted.")
    lines = [*theme.heading(title, facts, 84 if compact else 120), theme.legend(OUTCOMES)]
    columns = columns or [Column(np.array([]), "none", "", "no device")]
    colours = [theme.EMPTY, *OUTCOMES.values()]
    drawing = table.draw_table(lines, rows, columns, colours, totals, "to receive")
    return drawing, [moved[index].paths[0] for index in drawn]


def _received(move: Move) -> np.ndarray:
    return move.received * (0 if move.tied else len(move.paths))


def _place(info: LeafInfo | None, other: LeafInfo | None) -> str:
    if info is None:
        return "absent"
    retyped = other is not None and other.type_text != info.type_text
    return f"{info.type_text} " * retyped + info.place_text


def _held(info: LeafInfo | None) -> str:
    return size(info.shard_bytes if info else 0)
