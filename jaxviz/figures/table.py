"""A table of leaves by devices, as a plotly figure and as HTML that takes the explorer's clicks.

`device_map.py` fills a `Table`. This file chooses its columns, and draws it.
"""

import html
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxviz.figures import theme
from jaxviz.figures.charts import GAP, Side
from jaxviz.figures.theme import Drawing, escape
from jaxviz.placement.devices import Device, DeviceMesh, Roster
from jaxviz.placement.records import Placement
from jaxviz.text import count, ranges

# The tones of a row: it is misplaced or invalid, or it is large and replicated.
FAULT, HEAVY = "fault", "heavy"
# Marks as well as colours, so that they read in greyscale too.
_MARKS = {FAULT: "▲", HEAVY: "●"}
TONE_COLOURS = {FAULT: theme.ALERT, HEAVY: theme.AMBER}

# These are chosen, to keep a table quick to draw and to read.
MOST_FOLDED_ROWS, MOST_ROWS = 300, 4_000
MOST_DEVICES = 16  # More are folded.
_MOST_OTHERS = 6  # Columns for devices that hold other leaves than the main mesh's.
_MOST_LABELLED_COLUMNS = 32
_MOST_LABELLED_CELLS = 5_000  # Plotly measures every text.
_MOST_SHORT_IDS = 1_000  # Longer ids would widen every cell, so they are left to the hover.
_LABEL_CHARACTERS = 52

# In pixels.
_TALLEST = 32_000  # Browsers refuse a taller canvas.
_NARROW_PAGE = 860  # Text is left out where it would not fit a figure this wide.
_DIGIT_WIDTH = 5.6  # In 10 px Helvetica.
_HOVER_HEIGHT = 104

_GRID_END, _BARS_START = 0.87, 0.885  # As shares of the plot's width.
_SPACE = "\N{NO-BREAK SPACE}"  # Other spaces collapse in SVG.


class Header(NamedTuple):
    """One line above the cells, with a label for each column."""

    name: str
    labels: Sequence[str]

    def runs(self) -> Iterator[tuple[str, int, int]]:
        """Each stretch of equal labels, with its first column and its length."""
        start = 0
        for label, run in itertools.groupby(self.labels):
            length = len(list(run))
            yield label, start, length
            start += length


class Row(NamedTuple):
    """`fills` and `texts` have an entry for each column. `tone` is FAULT, HEAVY or empty."""

    label: str
    remark: str
    fills: Sequence[str]
    texts: Sequence[str]
    nbytes: int
    facts: Sequence[str]
    hover: Sequence[str]
    paths: Sequence[str]
    tone: str = ""


class Table(NamedTuple):
    """`columns` describes the devices of each column, and `key` names the colours in use."""

    title: str
    facts: Sequence[str]
    key: Mapping[str, str]
    alerts: Sequence[str]
    headers: Sequence[Header]
    columns: Sequence[str]
    rows: Sequence[Row]


def totals_header(totals: Sequence[int | None], what: str) -> Header:
    """Byte counts in one unit, which the header's name gives."""
    largest = max(filter(None, totals), default=0)
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    # A total that would round to four digits takes the next unit.
    power = next((n for n in range(len(units)) if largest < 999.5 * 1024**n), len(units) - 1)
    labels = []
    for total in totals:
        value = (total or 0) / 1024**power
        digits = 1 if power and 0 < value < 9.95 else 0
        labels.append("" if total is None else f"{value:.{digits}f}")
    return Header(f"{units[power]} {what}", labels)


def heaviest(weights: Sequence[tuple[bool, int]], most: int) -> list[int]:
    """The indices of the `most` heaviest rows, in order. A weight is (is marked, bytes)."""
    heaviest_first = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)
    return sorted(heaviest_first[:most])


class Column(NamedTuple):
    """`device` is None in a column that marks a gap. `label` replaces the id."""

    device: Device | None
    description: str
    label: str = ""


def mesh_columns(
    placement: Placement, mesh: DeviceMesh | None, fold: bool
) -> tuple[list[Column], list[Header]]:
    """The devices of the main mesh in its own order, then any others.

    Of many devices, only a few along each axis are shown. A spec treats every row of a mesh alike,
    so those tell as much as all of them would.
    """
    if fold and len(placement.roster) > MOST_DEVICES:
        columns, headers = _along_axes(mesh)
        others = _other_devices(placement, {column.device for column in columns})
        columns += others
        if headers and not others and len(placement.roster) > _MOST_SHORT_IDS:
            return columns, headers + device_headers(columns, placement.roster)[:-1]
    else:
        devices = dict.fromkeys([*(mesh.devices if mesh else ()), *placement.devices])
        columns = [Column(device, str(device)) for device in devices]
        headers = _coordinates(mesh) if mesh else []
    return columns, headers + device_headers(columns, placement.roster)


def alike_columns(devices: Roster, rows: Iterable[np.ndarray]) -> dict[Column, np.ndarray]:
    """Columns with their devices' indices. Of many devices, those with equal `rows` share one."""
    groups = np.arange(len(devices))
    if len(devices) > MOST_DEVICES:
        groups = devices.kinds.astype(np.int64)
        for codes in rows:
            # Each row splits the groups further, by numbering the distinct (group, code) pairs.
            pairs = groups * (int(codes.max()) + 1) + codes
            _, groups = np.unique(pairs, return_inverse=True)
    columns = {}
    for first in sorted(np.unique(groups, return_index=True)[1]):
        members = np.flatnonzero(groups == groups[first])
        columns[_group_column(devices[first], devices.ids[members])] = members
    return columns


def device_headers(columns: Sequence[Column], roster: Roster) -> list[Header]:
    """Ids, under the platform and the host where the devices differ in those."""
    devices, headers = [column.device for column in columns], []
    if len(roster.platforms) > 1:
        headers.append(Header("platform", [d.platform if d else "" for d in devices]))
    if roster.host_count > 1:
        # A column that stands for several devices may span hosts.
        hosts = [str(c.device.process) if c.device and not c.label else "" for c in columns]
        headers.append(Header("host", hosts))
    ids = [c.label or (str(c.device.id) if c.device else "") for c in columns]
    return [*headers, Header("device", ids)]


def _coordinates(mesh: DeviceMesh) -> list[Header]:
    along = np.unravel_index(np.arange(mesh.size), mesh.axis_sizes)
    return [
        Header(axis, list(map(str, coordinates)))
        for axis, coordinates in zip(mesh.axis_names, along, strict=True)
        if mesh.sizes[axis] > 1
    ]


def _along_axes(mesh: DeviceMesh | None) -> tuple[list[Column], list[Header]]:
    """For each axis, the devices whose coordinates on all the other axes are 0."""
    if mesh is None or mesh.size == 1:
        return [], []
    split = {axis: size for axis, size in mesh.sizes.items() if size > 1}
    most = 8 if len(split) == 1 else 4
    columns, names, coordinates = [], [], []
    stride = mesh.size
    for axis, size in split.items():
        stride //= size
        for index in Side(size, most, str).shown:
            device = None if index is None else mesh.roster[index * stride]
            where = f"{device}, at {axis}={index}" if device else f"more devices along {axis}"
            columns.append(Column(device, where))
            names.append(axis)
            coordinates.append(GAP if index is None else str(index))
    return columns, [Header("along axis", names), Header("coordinate", coordinates)]


def _other_devices(placement: Placement, shown: set[Device | None]) -> list[Column]:
    """A column for each set of devices that hold other leaves than those shown."""
    if len(placement.bytes_per_mesh) == 1:
        return []
    meshes_of = defaultdict(list)
    for number, mesh in enumerate(placement.bytes_per_mesh):
        for device in mesh.devices:
            meshes_of[device].append(number)
    alike = defaultdict(list)
    for device in placement.devices:
        alike[tuple(meshes_of[device])].append(device)
    unseen = sorted((group for group in alike.values() if shown.isdisjoint(group)), key=len)
    columns = [_group_column(group[0], [d.id for d in group]) for group in unseen[:_MOST_OTHERS]]
    if rest := sum(map(len, unseen[_MOST_OTHERS:])):
        columns.append(Column(None, count(rest, "more device"), label=GAP))
    return columns


def _group_column(first: Device, ids: Sequence[int] | np.ndarray) -> Column:
    if len(ids) == 1:
        return Column(first, str(first))
    description = f"{count(len(ids), 'device')}: {first.platform} {ranges(ids)}"
    return Column(first, description, label=f"{first.id}…")


def draw_table(table: Table) -> Drawing:
    """Headers lie at negative y, above the cells. To the right are size bars and facts."""
    rows, columns, above = table.rows, len(table.columns), len(table.headers)
    lines = [*theme.heading(table.title, table.facts, 120), theme.legend(table.key)]
    for alert in table.alerts:
        lines += (theme.coloured(f"<b>{x}</b>", theme.ALERT) for x in theme.wrapped(alert, 114))
    labels = []
    for row, label in zip(rows, _shortened([row.label for row in rows]), strict=True):
        labels.append(" ".join(filter(None, (_MARKS.get(row.tone), label, row.remark))))
    names = [theme.clip(header.name, _LABEL_CHARACTERS) for header in table.headers]
    facts = _aligned([row.facts for row in rows])
    left, right = round(14 + max(map(_pixels, labels + names))), theme.mono_width(facts, 10)
    cell_width = _GRID_END * (_NARROW_PAGE - left - right) / columns

    row_height = min(19, _TALLEST // (len(rows) + above))
    font = min(11, row_height - 1)
    height, top = row_height * (len(rows) + above), theme.heading_height(lines)
    down = (len(rows) - 0.5, -above - 0.5)
    # A row with no room above it for the hover box needs that room below.
    bottom = 6
    if top + row_height * above < _HOVER_HEIGHT:
        bottom = max(bottom, _HOVER_HEIGHT - max(0, top + height - _HOVER_HEIGHT))
    frame = theme.base_frame(lines, height, t=top, b=bottom, l=left, r=right) | {
        "xaxis": theme.axis((-0.5, columns - 0.5), domain=[0, _GRID_END]),
        "yaxis": theme.axis(
            down,
            [*map(_toned, labels, rows), *(f"<i>{escape(name)}</i>" for name in names)],
            tickvals=[*range(len(rows)), *range(-above, 0)],
            tickfont={"size": font},
            ticklabelstandoff=4,
            showspikes=False,
            unifiedhovertitle={"text": " "},
        ),
        # In this mode alone, plotly puts the hover box under the row and not on it.
        "hovermode": "y unified",
        "xaxis2": theme.axis(
            (0, max([1, *(row.nbytes for row in rows)])), domain=[_BARS_START, 1], anchor="y2"
        ),
        "yaxis2": theme.axis(
            down,
            list(map(_toned, facts, rows)),
            anchor="x2",
            side="right",
            ticklabelstandoff=4,
            tickfont={"family": theme.MONO, "size": min(10, font)},
        ),
    }
    sizes = {
        "type": "bar",
        "orientation": "h",
        "x": [row.nbytes for row in rows],
        "xaxis": "x2",
        "yaxis": "y2",
        "width": 0.55,
        "marker": {"color": [TONE_COLOURS.get(row.tone, theme.GREY) for row in rows]},
        "hoverinfo": "skip",
    }
    traces = [
        _cell_trace(table, cell_width),
        _header_trace(table, cell_width),
        sizes,
        _hover_trace(table),
    ]
    return {"data": traces, "layout": frame}


def _cell_trace(table: Table, cell_width: float) -> Drawing:
    codes: dict[str, int] = {theme.EMPTY: 0}
    grid, texts = [], []
    for row in table.rows:
        grid.append([codes.setdefault(fill, len(codes)) for fill in row.fills])
        texts.append([x if len(x) * _DIGIT_WIDTH < cell_width else "" for x in row.texts])
    is_labelled = len(table.columns) <= _MOST_LABELLED_COLUMNS
    cells = theme.heatmap(grid, list(codes), hoverinfo="skip", xgap=2 if is_labelled else 0)
    if is_labelled and len(grid) * len(table.columns) <= _MOST_LABELLED_CELLS:
        font = {"color": theme.INK_ON_FILL, "size": 10}
        cells |= {"text": texts, "texttemplate": "%{text}", "textfont": font}
    return cells


def _header_trace(table: Table, cell_width: float) -> Drawing:
    """A bar for each stretch of equal labels. A label that would touch its neighbour is dropped."""
    bars = []
    for y, header in enumerate(table.headers, -len(table.headers)):
        for label, start, length in header.runs():
            fits = len(label) * _DIGIT_WIDTH + 3 < length * cell_width
            hover = table.columns[start] if length == 1 else f"{header.name}: {label}"
            if label:
                bars.append((start - 0.47, length - 0.06, y, label if fits else "", hover))
    starts, lengths, lines, labels, hovers = zip(*bars, strict=True)
    return {
        "type": "bar",
        "orientation": "h",
        "base": starts,
        "x": lengths,
        "y": lines,
        "width": 0.88,
        "offset": -0.44,
        "marker": {"color": theme.EMPTY, "line": {"width": 0}},
        "text": list(map(escape, labels)),
        "textposition": "inside",
        "insidetextanchor": "middle",
        "constraintext": "none",
        "textangle": 0,
        "textfont": {"size": 10, "color": theme.INK},
        "hovertext": list(map(escape, hovers)),
        "hoverinfo": "text",
    }


def _hover_trace(table: Table) -> Drawing:
    """One clear bar for each row carries its hover text; a string for each cell is far slower."""
    return {
        "type": "bar",
        "orientation": "h",
        "x": [len(table.columns)] * len(table.rows),
        "base": -0.5,
        "width": 1,
        "offset": -0.5,
        "marker": {"color": theme.CLEAR, "line": {"width": 0}},
        "hovertext": ["<br>".join(map(escape, row.hover)) for row in table.rows],
        "hoverinfo": "text",
    }


def _toned(text: str, row: Row) -> str:
    if not row.tone:
        return escape(text)
    return f"<b>{theme.marked(text, TONE_COLOURS[row.tone] == theme.ALERT)}</b>"


def _shortened(labels: Sequence[str]) -> list[str]:
    """Long labels lose parts to a `*`, and so still match their leaves.

    The parts that most rows share go first, since they tell rows apart the least.
    """
    shared = Counter(part for label in labels for part in set(label.split("/")))

    def shorten(label: str) -> str:
        parts = label.split("/")
        long = [index for index, part in enumerate(parts[:-1]) if len(part) > 4]
        for index in sorted(long, key=lambda i: (-shared[parts[i]], -len(parts[i])))[:-1]:
            if len(label) > _LABEL_CHARACTERS:
                parts[index] = "*"
                label = re.sub(r"(\A|/)\*(/\*)+(?=/)", r"\1*", "/".join(parts))
        if len(label) <= _LABEL_CHARACTERS:
            return label
        head, tail = label[:20], label[21 - _LABEL_CHARACTERS :]
        return f"{head.partition('[')[0]}*{tail.rpartition(']')[2]}"  # Never half a class.

    return list(map(shorten, labels))


def _aligned(facts: Sequence[Sequence[str]]) -> list[str]:
    """Monospaced columns, the first flush right."""
    columns: list[list[str]] = []
    for column in zip(*facts, strict=True):
        texts = [theme.clip(text, 30) for text in column]
        width, pad = max(map(len, texts)), str.ljust if columns else str.rjust
        columns.append([pad(text, width, _SPACE) for text in texts])
    return [(2 * _SPACE).join(line).rstrip() for line in zip(*columns, strict=True)]


def _pixels(label: str) -> float:
    """About how wide a label is in 11 px Helvetica."""
    width = 0.0
    for character in label:
        if character in "ijlftr/.*[] ":
            width += 3.4
        elif character in "mw" or character.isupper():
            width += 9
        else:
            width += 6.1
    return width


def table_html(table: Table, numbers: Mapping[str, int], chosen: Collection[str]) -> str:
    """A row reports its first path's number. Rows that hold a `chosen` path are marked."""
    longest = max([1, *(row.nbytes for row in table.rows)])
    head = "".join(_header_html(header, table) for header in table.headers)
    lines = []
    for row in table.rows:
        is_chosen = any(path in chosen for path in row.paths)
        hint = html.escape("\n".join([": ".join(row.hover[:2]), " ".join(row.hover[2:])]))
        lines.append(
            f'<div class="jv-line jv-{row.tone or "plain"}" role="row" data-hint="{hint}" '
            f'data-row="{numbers[row.paths[0]]}" aria-selected="{str(is_chosen).lower()}">'
            f"{_row_html(row, longest)}</div>"
        )
    return (
        f'<div class="jv-table" role="grid" style="--columns: {len(table.columns)}">'
        f'<div class="jv-head">{head}</div>{"".join(lines)}</div>'
    )


def key_html(table: Table) -> str:
    swatches = []
    for name, colour in table.key.items():
        swatches.append(f'<span><i style="background: {colour}"></i>{html.escape(name)}</span>')
    return f"<div>{' '.join(swatches)}</div><div>{html.escape(' '.join(table.facts[1:]))}</div>"


def _header_html(header: Header, table: Table) -> str:
    cells = []
    for label, start, length in header.runs():
        hint = f' data-hint="{html.escape(table.columns[start])}"' if length == 1 else ""
        cells.append(f'<i style="grid-column: span {length}"{hint}>{html.escape(label)}</i>')
    name = f"<label>{html.escape(header.name)}</label>"
    return f'<div class="jv-line" role="row">{name}{"".join(cells)}</div>'


def _row_html(row: Row, longest: int) -> str:
    cells = []
    for fill, text in zip(row.fills, row.texts, strict=True):
        ink = f"; color: {theme.INK_ON_FILL}" if text else ""
        cells.append(f'<i style="background: {fill}{ink}">{text}</i>')
    amount, place, *_ = map(escape, row.facts)
    return (
        f"<label>{_MARKS.get(row.tone, '')} <span><bdi>{html.escape(row.label)}</bdi></span>"
        f"<small>{html.escape(row.remark)}</small></label>{''.join(cells)}"
        f'<u><u style="width: {row.nbytes / longest:.1%}"></u></u>'
        f"<data>{amount}</data><samp>{place}</samp>"
    )
