"""Folding devices into the columns of a table."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxviz.placement.devices import Roster
from jaxviz.text import count, ranges

_UNFOLDED_DEVICES = 16
_UNFOLDED_HOSTS = 8


@dataclass(frozen=True)
class Column:
    """Devices that look the same in every row; `members` are indices into the device list."""

    members: np.ndarray
    label: str
    band: str
    description: str


def fold_devices(devices: Roster, rows: Iterable[np.ndarray], fold: bool) -> list[Column]:
    """One column a device, or with many, one for each group with equal codes in all `rows`."""
    if not devices:
        return []
    ids, hosts, kinds, host_count = devices.ids, devices.hosts, devices.kinds, devices.host_count
    groups = np.arange(len(devices))
    if fold and len(devices) > _UNFOLDED_DEVICES:
        groups = kinds.astype(np.int64)
        for codes in [*rows, *([hosts] if host_count <= _UNFOLDED_HOSTS else [])]:
            groups = np.unique(groups * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
    order = np.argsort(groups, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    columns = []
    for members in sorted(parts, key=lambda part: part[0]):
        first = devices[members[0]]
        on_hosts = ranges(hosts[members], 2)
        host = f"host {on_hosts}" if on_hosts.isdigit() else f"hosts {on_hosts}"
        band = " ".join([first.platform] * bool(kinds.any()) + [host] * (host_count > 1))
        label, description = str(first.id), str(first)
        if len(members) > 1:
            label = ranges(ids[members], 2) if len(parts) <= 3 else f"{first.id}…"
            description = (
                f"{count(len(members), 'device')}: {first.platform} {ranges(ids[members])}"
            )
        columns.append(Column(members, label, band, description + f", {host}" * (host_count > 1)))
    return columns
