"""What each device keeps, gains and frees between two placements of a tree."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np

from jaxviz.placement import folding
from jaxviz.placement.devices import Device, DeviceMesh, display_order
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Placement

NEITHER, KEPT, CHANGED, GAINED, FREED = range(5)


@dataclass(frozen=True)
class Move:
    """Leaves that move alike. `outcomes` and `received` (bytes a leaf) run over the devices."""

    paths: tuple[str, ...]
    before: LeafInfo | None
    after: LeafInfo | None
    outcomes: np.ndarray
    received: np.ndarray
    tied: bool


def moves(before: Placement, after: Placement) -> tuple[list[Device], list[Move]]:
    """The devices of both placements, and the leaves that differ, matched by path."""
    stand_ins = _stand_ins(before, after)
    both = {stand_ins.get(device, device) for device in (*before.devices, *after.devices)}
    devices = sorted(both, key=display_order)
    numbers = {device: number for number, device in enumerate(devices)}

    @cache
    def columns(mesh: DeviceMesh) -> np.ndarray:
        return np.array([numbers[stand_ins.get(device, device)] for device in mesh.devices])

    def boxes(info: LeafInfo | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Whether each device holds a shard, and that shard's first and last corner."""
        holds = np.zeros(len(devices), dtype=bool)
        extent = np.array(info.shard_shape if info else (), dtype=np.int64)
        starts = np.zeros((len(devices), len(extent)), dtype=np.int64)
        if info and info.holder:
            where = columns(info.holder)
            holds[where] = True
            starts[where] = info.shards_at(np.arange(len(where))) * extent
        return holds, starts, starts + extent

    @cache
    def compare(old: LeafInfo | None, new: LeafInfo | None) -> tuple[np.ndarray, np.ndarray]:
        (had, old_start, old_stop), (has, new_start, new_stop) = boxes(old), boxes(new)
        same = np.zeros(len(devices), dtype=bool)
        missing = has * (math.prod(new.shard_shape) if new else 0)
        if old and new and _contents(old) == _contents(new):
            overlap = np.minimum(old_stop, new_stop) - np.maximum(old_start, new_start)
            missing = missing - (had & has) * overlap.clip(0).prod(axis=1)
            same = ((old_start == new_start) & (old_stop == new_stop)).all(axis=1)
        outcomes = np.select(
            [had & has & same, had & has, has, had], [KEPT, CHANGED, GAINED, FREED]
        )
        return outcomes, -(-missing * (new.item_bits if new else 0) // 8)

    old = {leaf.path: leaf.info for leaf in before}
    new = {leaf.path: leaf.info for leaf in after}
    ties = {leaf.path for leaf in after if leaf.tied_to}
    paths = tuple(new | old)
    keys = [(old.get(path), new.get(path), path in ties) for path in paths]
    found = []
    for members in folding.fold(paths, keys):
        was, now, tied = keys[members[0]]
        outcomes, received = compare(was, now)
        if outcomes.max(initial=NEITHER) > KEPT or _state(was) != _state(now):
            found.append(Move(tuple(paths[i] for i in members), was, now, outcomes, received, tied))
    return devices, found


def explicit_axes(info: LeafInfo) -> list[str]:
    types = zip(info.mesh.axis_names, info.mesh.axis_types, strict=True) if info.mesh else ()
    return [axis for axis, kind in types if kind == "Explicit"]


def _contents(info: LeafInfo) -> tuple[object, ...]:
    return (info.shape, info.dtype, info.memory, info.unreduced)


def _state(info: LeafInfo | None) -> tuple[object, ...] | None:
    return (*_contents(info), info.status, info.committed, explicit_axes(info)) if info else None


def _stand_ins(before: Placement, after: Placement) -> dict[Device, Device]:
    """The real device that each planned one is taken to be, when only one side is a preview."""
    planned, real = (before, after) if before.planned else (after, before)
    if real.planned or not planned.planned or not real.devices:
        return {}
    [(platform, _)] = Counter(device.platform for device in real.devices).most_common(1)
    pool = [device for device in real.devices if device.platform == platform]
    # Ids have gaps across processes, so with no device to spare they pair off in order.
    in_order = real.roster.host_count > 1 and len(pool) == len(planned.devices)
    by_id = dict(enumerate(pool)) if in_order else {device.id: device for device in pool}
    return {device: by_id.get(device.id, device) for device in planned.devices}
