"""A lower bound on the time of a collective, after How to Scale Your Model, chapters 3 and 12.

Links run at their full rate, and collectives that share a link run one after another.
"""

import math
from collections.abc import Iterable

import numpy as np

from jaxviz.hardware.accelerators import Hardware, Torus

_HOP_SECONDS = 1e-6


def seconds(
    kind: str,
    nbytes: float,
    groups: np.ndarray,
    extents: Iterable[int],
    devices: int,
    hardware: Hardware | None,
) -> float | None:
    """The time of one execution, or None if it needs a link speed that is not known.

    `extents` gives the length of a group along each mesh axis that it spans.
    """
    if hardware is None:
        return None
    torus = hardware.torus
    # An island is what the fast links join: one host of GPUs, or one pod of TPUs.
    spanned = most_distinct(groups // (torus.pod if torus else hardware.devices_per_host))
    members = groups.shape[1]
    near = members / spanned
    if kind == "collective-permute":
        inside, between = (nbytes, 0.0) if spanned == 1 else (0.0, nbytes)
    elif kind == "all-to-all":
        inside, between = nbytes * (near - 1) / members, nbytes * (members - near) / members
    else:  # The members on one island share out what must leave it.
        inside, between = nbytes * (near - 1) / near, nbytes * (spanned - 1) / spanned / near
    latency = 0.0
    if torus and inside:
        links, hops, side, directions = _rings(extents, min(devices, torus.pod), torus)
        if kind == "all-to-all":  # A quarter of a ring's data crosses its middle, each way.
            inside = nbytes * side / 4 / directions
        elif kind != "collective-permute":
            inside /= links
        latency = _HOP_SECONDS * (1 if kind == "collective-permute" else hops)
    link, network = hardware.link_bandwidth, hardware.network_bandwidth
    if (inside and not link) or (between and not network):
        return None
    slowest = max(latency, inside / (link or 1), between / (network or 1))
    return 2 * slowest if kind == "all-reduce" else slowest


def most_distinct(rows: np.ndarray) -> int:
    """The largest number of different values in one row."""
    return 1 + int(np.count_nonzero(np.diff(np.sort(rows)), axis=1).max())


def _rings(extents: Iterable[int], chips: int, torus: Torus) -> tuple[int, int, float, int]:
    """The links in use, the hops, the longest side, and in how many directions that side sends.

    A mesh axis lies along one side of the torus, or folds over several when it is longer than any.
    """
    sides = []
    for extent in extents:
        extent = min(extent, chips)
        folds = math.ceil(round(torus.rank * math.log(extent, chips), 6)) if extent > 16 else 1
        wraps = extent % torus.wrap_side == 0 and chips >= torus.wrap_slice
        sides += [(extent ** (1 / folds), 2 if wraps else 1)] * folds
    links = sum(sorted((directions for _, directions in sides), reverse=True)[: torus.rank])
    hops = sum(side / 2 if directions == 2 else side - 1 for side, directions in sides)
    return links, round(hops), *max(sides)
