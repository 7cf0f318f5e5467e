"""A step's source as HTML, with a spec, bytes and collectives on each line. It needs no script."""

from importlib.resources import files

from jaxviz.compiler.listing import Line, Listing
from jaxviz.figures import source_rows, theme
from jaxviz.figures.cards import notice, text
from jaxviz.figures.source_rows import Row
from jaxviz.figures.traffic import COLOURS
from jaxviz.text import size

CSS = files(__package__).joinpath("source_view.css").read_text(encoding="utf-8")
_COLUMNS = ("largest value", "spec", "held at the peak", "sends in a call")
_MOST_SENDS = 2


def source_html(listing: Listing) -> str:
    """Row N has `data-row="N"` and stands for `listing[N]`. A click on it opens its details."""
    longest = max([1, *(line.held_bytes for line in listing)])
    parts = []
    for section in source_rows.sections(listing):
        parts.append(f'<div class="jv-where">{text(section.title)}</div>')
        for row in section.rows:
            parts.append(_row(listing, row, longest))
    head = "".join(f"<span>{name}</span>" for name in _COLUMNS)
    hint = " Click a line." if listing.lines else ""
    sentences = "\n".join(source_rows.summary(listing))
    notes = " ".join(
        [*source_rows.footnotes(listing), "Pale figures belong to the functions that a line calls."]
    )
    return (
        f'<div class="jv-source"><style>{CSS}</style><div class="jv-listing">'
        f'<div class="jv-code jv-top"><span><b>Source.</b>{hint}</span>'
        f'<span class="jv-figures">{head}</span></div>'
        f"{''.join(parts)}</div>{notice(sentences) if sentences else ''}"
        f'<div class="jv-small">{text(notes)}</div></div>'
    )


def folded_html(listing: Listing) -> str:
    """One line for a run's card, which opens to the source and names the other views."""
    return (
        '<details class="jv-inside"><summary><b>Look inside:</b> your source, line by line. '
        "Also <code>.listing()</code>, <code>.figure('timeline')</code> and "
        f"<code>.figure('peak')</code>.</summary>{source_html(listing)}</details>"
    )


def line_html(line: Line) -> str:
    """One line by itself, opened."""
    title = f'<div class="jv-where">{text(line.source)}  {text(line.code.strip())}</div>'
    return f'<div class="jv-source"><style>{CSS}</style>{title}{details_html(line)}</div>'


def details_html(line: Line) -> str:
    cells = []
    for heading, rows in source_rows.details(line):
        for number, row in enumerate(rows):
            cells.append(f"<b>{heading if number == 0 else ''}</b>")
            cells += (f"<span>{text(cell)}</span>" for cell in row)
    if line.called_buffers or line.called_collectives or not cells:
        cells.append(f"<i>{source_rows.called_text(line)}</i>")
    return f'<div class="jv-details">{"".join(cells)}</div>'


def _row(listing: Listing, row: Row, longest: int) -> str:
    classes = "jv-code jv-resumes" if row.follows_gap else "jv-code"
    code = theme.clip(row.code.lstrip(), 240)
    indent = min(len(row.code) - len(row.code.lstrip()), 24)
    cells = (
        f'<span class="jv-text" style="--indent: {indent}ch">'
        f"<small>{row.number or ''}</small>{text(code)}</span>"
    )
    if row.position is None:
        return f'<div class="{classes} jv-idle">{cells}</div>'
    line = listing[row.position]
    value = line.largest
    made = (value.info.type_text, source_rows.spec_text(value)) if value else ("", "")
    figures = "".join(f"<span>{text(cell).replace(',', ',<wbr>')}</span>" for cell in made)
    cells += f'<span class="jv-figures">{figures}{_held(line, longest)}{_sends(line)}</span>'
    marks = f'class="{classes}" data-row="{row.position}"'
    return f"<details><summary {marks}>{cells}</summary>{details_html(line)}</details>"


def _held(line: Line, longest: int) -> str:
    own = ""
    if line.held_bytes > longest / 10_000:  # A loop's counter and the like are only noise.
        saved = sum(buffer.bytes for buffer in line.buffers if buffer.kind == "saved")
        widths = {"jv-saved": saved, "jv-made": line.held_bytes - saved}
        bar = "".join(
            f'<i class="{name}" style="width: {nbytes / longest:.1%}"></i>'
            for name, nbytes in widths.items()
            if nbytes
        )
        own = f'<div class="jv-held"><span>{bar}</span><span>{size(line.held_bytes)}</span></div>'
    return f"<span>{own}{_called(line.called_held_bytes)}</span>"


def _sends(line: Line) -> str:
    sent = source_rows.sends(line.collectives)
    shown = sent if len(sent) <= _MOST_SENDS + 1 else sent[:_MOST_SENDS]
    chips = [
        f'<div><span><i style="background: {COLOURS.get(kind, theme.GREY)}"></i>'
        f"{text(kind)} {text(axes)}</span><span>{size(nbytes)}</span></div>"
        for kind, axes, nbytes in shown
    ]
    if rest := sent[len(shown) :]:
        amount = size(sum(nbytes for _, _, nbytes in rest))
        chips.append(f"<div><span>{len(rest)} more</span><span>{amount}</span></div>")
    return f'<span class="jv-sends">{"".join(chips)}{_called(line.called_sent_bytes)}</span>'


def _called(nbytes: int) -> str:
    return f'<div class="jv-called"><span>{size(nbytes)}</span></div>' if nbytes else ""
