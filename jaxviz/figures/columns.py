"""Which devices a table's columns stand for, and the header that says so."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxviz.figures.grid import GAP, Side
from jaxviz.figures.table import Header
from jaxviz.placement.devices import Device, DeviceMesh, Roster
from jaxviz.placement.records import Placement
from jaxviz.text import count, ranges

MOST_DEVICES = 16
_MOST_OTHERS = 6
_MOST_SHORT_IDS = 1_000  # Longer ids would widen every cell, so they are left to the hover.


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
        others = _unlike(placement, {column.device for column in columns})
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
            groups = np.unique(groups * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
    columns = {}
    for first in sorted(np.unique(groups, return_index=True)[1]):
        members = np.flatnonzero(groups == groups[first])
        columns[_standing_for(devices[first], devices.ids[members])] = members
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


def _unlike(placement: Placement, shown: set[Device | None]) -> list[Column]:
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
    columns = [_standing_for(group[0], [d.id for d in group]) for group in unseen[:_MOST_OTHERS]]
    if rest := sum(map(len, unseen[_MOST_OTHERS:])):
        columns.append(Column(None, count(rest, "more device"), label=GAP))
    return columns


def _standing_for(first: Device, ids: Sequence[int] | np.ndarray) -> Column:
    if len(ids) == 1:
        return Column(first, str(first))
    description = f"{count(len(ids), 'device')}: {first.platform} {ranges(ids)}"
    return Column(first, description, label=f"{first.id}…")
