"""What a device map or a diff shows, read back from its figure."""

import re

from jaxviz.figures import theme


def row_texts(figure):
    ticks = zip(figure.layout.yaxis.tickvals, figure.layout.yaxis.ticktext, strict=True)
    return [text for y, text in ticks if y >= 0]


def label(text):
    """Without the row's mark, and the remarks that follow it."""
    return re.sub(r"<.*?>|[▲●] | ×[\d,]+| \+[\w,]+$| \(input\)", "", text)


def labels(figure):
    return list(map(label, row_texts(figure)))


def alerts(figure):
    return [label(text) for text in row_texts(figure) if theme.ALERT in text]


def header(figure, name):
    """The labels of one line above the cells, one for each stretch."""
    axis, bars = figure.layout.yaxis, figure.data[1]
    ticks = zip(axis.tickvals, axis.ticktext, strict=True)
    y = max(y for y, text in ticks if y < 0 and name in text)
    return [text for line, text in zip(bars.y, bars.text, strict=True) if line == y]


def totals(figure):
    """The bytes that the hover gives for each column of the header's last line."""
    bars = figure.data[1]
    hovers = [text for y, text in zip(bars.y, bars.hovertext, strict=True) if y == -1]
    return [int(re.search(r"([\d,]+) bytes", text)[1].replace(",", "")) for text in hovers]


def fills(figure):
    colours = [colour for _, colour in figure.data[0].colorscale[::2]]
    return [[colours[code] for code in row] for row in figure.data[0].z]
