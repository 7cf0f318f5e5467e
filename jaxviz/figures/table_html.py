"""A table of leaves by devices as HTML, which can scroll under its header and take clicks."""

from collections.abc import Collection, Mapping
from html import escape

from jaxviz.figures import theme
from jaxviz.figures.table import MARKS, Header, Row, Table


def table_html(table: Table, numbers: Mapping[str, int], chosen: Collection[str]) -> str:
    """A row reports its first path's number. Rows that hold a `chosen` path are marked."""
    longest = max([1, *(row.nbytes for row in table.rows)])
    head = "".join(_header(header, table) for header in table.headers)
    lines = []
    for row in table.rows:
        is_chosen = any(path in chosen for path in row.paths)
        hint = escape("\n".join([": ".join(row.hover[:2]), " ".join(row.hover[2:])]))
        lines.append(
            f'<div class="jv-line jv-{row.tone or "plain"}" role="row" data-hint="{hint}" '
            f'data-row="{numbers[row.paths[0]]}" aria-selected="{str(is_chosen).lower()}">'
            f"{_row(row, longest)}</div>"
        )
    return (
        f'<div class="jv-table" role="grid" style="--columns: {len(table.columns)}">'
        f'<div class="jv-head">{head}</div>{"".join(lines)}</div>'
    )


def key_html(table: Table) -> str:
    swatches = []
    for name, colour in table.key.items():
        swatches.append(f'<span><i style="background: {colour}"></i>{escape(name)}</span>')
    return f"<div>{' '.join(swatches)}</div><div>{escape(' '.join(table.facts[1:]))}</div>"


def _header(header: Header, table: Table) -> str:
    cells = []
    for label, start, length in header.runs():
        hint = f' data-hint="{escape(table.columns[start])}"' if length == 1 else ""
        cells.append(f'<i style="grid-column: span {length}"{hint}>{escape(label)}</i>')
    name = f"<label>{escape(header.name)}</label>"
    return f'<div class="jv-line" role="row">{name}{"".join(cells)}</div>'


def _row(row: Row, longest: int) -> str:
    cells = []
    for fill, text in zip(row.fills, row.texts, strict=True):
        ink = f"; color: {theme.INK_ON_FILL}" if text else ""
        cells.append(f'<i style="background: {fill}{ink}">{text}</i>')
    amount, place, *_ = map(escape, row.facts)
    return (
        f"<label>{MARKS.get(row.tone, '')} <span><bdi>{escape(row.label)}</bdi></span>"
        f"<small>{escape(row.remark)}</small></label>{''.join(cells)}"
        f'<u><u style="width: {row.nbytes / longest:.1%}"></u></u>'
        f"<data>{amount}</data><samp>{place}</samp>"
    )
