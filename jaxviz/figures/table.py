"""A table of leaves by devices, as data. `table_plot` and `table_html` draw it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxviz.figures import theme

MOST_FOLDED_ROWS, MOST_ROWS = 300, 4_000
MOST_LABELLED_COLUMNS = 32
FAULT, HEAVY = "fault", "heavy"
# Marks as well as colours, so that they read in greyscale too.
MARKS = {FAULT: "▲", HEAVY: "●"}
TONE_COLOURS = {FAULT: theme.ALERT, HEAVY: theme.AMBER}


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


def most_telling(weights: Sequence[tuple[bool, int]], most: int) -> list[int]:
    """The indices of the `most` heaviest rows, in their own order."""
    heaviest_first = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)
    return sorted(heaviest_first[:most])
