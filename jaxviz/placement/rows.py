"""The rows of the device map and of a diff.

`leaf_rows` folds repeated layers and their moments into rows. `moves` says what each device keeps,
gains and frees between two placements.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

import numpy as np

from jaxviz.placement import patterns
from jaxviz.placement.devices import Device, DeviceMesh, display_order
from jaxviz.placement.records import Placement, moments_of
from jaxviz.placement.specs import LeafInfo

# What becomes of a leaf's shard on one device.
NEITHER, KEPT, CHANGED, GAINED, FREED = range(5)

# These three are chosen, to keep the map short and quick.
_OUTNUMBERED = 3  # A row is an exception when another of its family has this many times its leaves.
_MOST_LISTED_APART = 3  # Up to this many exceptions get a row each.
_MOST_SIBLINGS = 16  # A row's glob is tested against this many rows that share its template.


@dataclass(frozen=True)
class LeafRow:
    """`label` is a glob for `paths`. `moments` are optimizer leaves that are placed like them.

    `oddity` says why the row stands out, if it does.
    """

    label: str
    paths: tuple[str, ...]
    info: LeafInfo
    role: str
    shard_bytes: int  # Of all its leaves, on each device that holds them.
    tied_to: str | None = None
    moments: tuple[str, ...] = ()
    moment_names: tuple[str, ...] = ()
    oddity: str = ""
    is_pmap_replica: bool = False

    @property
    def is_split(self) -> bool:
        """Whether devices hold different parts of it."""
        return self.info.is_split and not self.is_pmap_replica

    @property
    def all_paths(self) -> tuple[str, ...]:
        return self.paths + self.moments

    @property
    def device_bytes(self) -> int:
        return self.shard_bytes if self.info.memory == "device" else 0


def leaf_rows(
    placement: Placement,
    faults: Mapping[str, str],
    *,
    fold: bool = True,
    join_moments: bool = True,
    only: str | None = None,
    keep_moments: bool = False,
    apart: Collection[str] = (),
) -> list[LeafRow]:
    """Leaves share a row only while their placement agrees.

    `faults` says what is wrong with some paths, and `only` filters by glob. With `keep_moments`,
    a parameter that passes the filter brings its moments along. The paths in `apart` share no row
    with the others.
    """
    leaves, paths, roles = placement.leaves, placement.paths, placement.roles
    pattern = (only or "").strip().strip("/")
    kept = _filtered(placement, pattern, keep_moments) if pattern else range(len(paths))
    places = {info: _placing(info) for info in placement.alike}
    # A moment shares its parameter's row only if they agree in all of this.
    replicas = placement.pmap_replicas
    states = [
        (places[leaf.info], leaf.tied_to is None, faults.get(path), path in apart, path in replicas)
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    joined = _joined_moments(placement, states, kept) if join_moments else {}
    absorbed = {moment for moments in joined.values() for moment, _ in moments}

    def row_of(members: list[int], siblings: list[list[int]]) -> LeafRow:
        first, names = leaves[members[0]], tuple(paths[index] for index in members)
        moments = [moment for index in members for moment in joined.get(index, ())]
        counted = [*members, *(moment for moment, _ in moments)]
        held = 0 if first.tied_to else sum(leaves[index].info.shard_bytes for index in counted)
        return LeafRow(
            label=_row_glob(names, [paths[group[0]] for group in siblings[:_MOST_SIBLINGS]]),
            paths=names,
            info=first.info,
            role=roles[members[0]],
            shard_bytes=held,
            tied_to=first.tied_to,
            moments=tuple(paths[moment] for moment, _ in moments),
            moment_names=tuple(dict.fromkeys(name for _, name in moments)),
            is_pmap_replica=first.path in replicas,
        )

    keys = [
        (leaf.info, state, role, index in absorbed, len(joined.get(index, ())))
        for index, (leaf, state, role) in enumerate(zip(leaves, states, roles, strict=True))
    ]
    templates = patterns.templates(paths)
    groups = patterns.fold(paths, keys)
    # Groups that share a template are siblings. Those that also share a shape are a family.
    families, siblings = defaultdict(list), defaultdict(list)
    for members in groups:
        families[templates[members[0]], leaves[members[0]].shape].append(members)
        siblings[templates[members[0]]].append(members)

    rows: dict[int, LeafRow] = {}
    for (template, _), family in families.items():
        family.sort(key=len, reverse=True)
        usual = leaves[family[0][0]].info
        for members in family:
            info, oddity = leaves[members[0]].info, faults.get(paths[members[0]], "")
            is_outnumbered = len(members) * _OUTNUMBERED <= len(family[0])
            is_unlike = info.status != "invalid" and places[info] != places[usual]
            # Leaves that the user has just set apart are unlike their peers on purpose.
            if is_outnumbered and is_unlike and not oddity and paths[members[0]] not in apart:
                oddity = f"Most leaves like it are placed otherwise: {usual.place_text}."
            shown = [index for index in members if index in kept and index not in absorbed]
            is_stray = bool(oddity) and len(shown) <= _MOST_LISTED_APART and len(family) > 1
            if is_stray or not fold:
                parts = [[index] for index in shown]
            else:
                parts = [shown] if shown else []
            for part in parts:
                row = row_of(part, siblings[template])
                rows[part[0]] = replace(row, oddity=oddity) if oddity else row
    return list(rows.values()) if fold else [rows[index] for index in sorted(rows)]


def _filtered(placement: Placement, pattern: str, keep_moments: bool) -> set[int]:
    """The indices of the leaves that pass a filter, in which case does not matter."""
    kept = patterns.matching_subtrees(pattern.lower(), tuple(map(str.lower, placement.paths)))
    if keep_moments:
        kept |= {x.leaf for x in moments_of(placement).matched if x.parameters[0] in kept}
    return kept


def _joined_moments(
    placement: Placement, states: Sequence[object], kept: Collection[int]
) -> dict[int, list[tuple[int, str]]]:
    """For each parameter, the index and name of the moments that can share its row."""
    joined = defaultdict(list)
    for moment, parameters, name in moments_of(placement).matched:
        parameter = parameters[0]
        if states[moment] == states[parameter] and moment in kept and parameter in kept:
            joined[parameter].append((moment, name))
    return joined


def _row_glob(paths: tuple[str, ...], siblings: list[str]) -> str:
    """Numbers become `*`, unless that would cover a row whose first path is in `siblings`."""
    starred = patterns.folded_glob(paths)
    covers_others = any(fnmatchcase(other, starred) and other not in paths for other in siblings)
    return patterns.folded_glob(paths, exact=True) if covers_others else starred


def _placing(info: LeafInfo) -> tuple[object, ...]:
    return (info.status, info.mesh, info.spec, info.memory, info.unreduced)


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
    real_for = _real_devices_for(before, after)
    both = {real_for.get(device, device) for device in (*before.devices, *after.devices)}
    devices = sorted(both, key=display_order)
    numbers = {device: number for number, device in enumerate(devices)}

    @cache
    def columns(mesh: DeviceMesh) -> np.ndarray:
        return np.array([numbers[real_for.get(device, device)] for device in mesh.devices])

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
        """Each device's outcome, and the bytes of its new shard that it does not hold yet."""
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
        missing_bits = missing * (new.item_bits if new else 0)
        return outcomes, (missing_bits + 7) // 8

    old = {leaf.path: leaf.info for leaf in before}
    new = {leaf.path: leaf.info for leaf in after}
    ties = {leaf.path for leaf in after if leaf.tied_to}
    paths = tuple(new | old)
    keys = [(old.get(path), new.get(path), path in ties) for path in paths]
    found = []
    for members in patterns.fold(paths, keys):
        was, now, tied = keys[members[0]]
        outcomes, received = compare(was, now)
        if outcomes.max(initial=NEITHER) > KEPT or _visible_state(was) != _visible_state(now):
            found.append(Move(tuple(paths[i] for i in members), was, now, outcomes, received, tied))
    return devices, found


def explicit_axes(info: LeafInfo) -> list[str]:
    if info.mesh is None:
        return []
    types = zip(info.mesh.axis_names, info.mesh.axis_types, strict=True)
    return [axis for axis, kind in types if kind == "Explicit"]


def _contents(info: LeafInfo) -> tuple[object, ...]:
    return (info.shape, info.dtype, info.memory, info.unreduced)


def _visible_state(info: LeafInfo | None) -> tuple[object, ...] | None:
    return (*_contents(info), info.status, info.committed, explicit_axes(info)) if info else None


def _real_devices_for(before: Placement, after: Placement) -> dict[Device, Device]:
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
