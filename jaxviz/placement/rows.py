"""A placement folded into rows: repeated layers together, and moments with their parameter."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from jaxviz.placement import folding, globs
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.moments import moments_of
from jaxviz.placement.records import Placement

# A row is an exception when another of its family has this many times its leaves.
_OUTNUMBERED = 3
_MOST_LISTED_APART = 3
_MOST_KIN = 16


@dataclass(frozen=True)
class LeafRow:
    """`label` is a glob for `paths`. `moments` are optimizer leaves that are placed like them."""

    label: str
    paths: tuple[str, ...]
    info: LeafInfo
    role: str
    shard_bytes: int  # Of all its leaves, on each device that holds them.
    tied_to: str | None = None
    moments: tuple[str, ...] = ()
    moment_names: tuple[str, ...] = ()
    oddity: str = ""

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
    apart: Collection[str] = (),
) -> list[LeafRow]:
    """Leaves share a row only while their placement agrees.

    `faults` says what is wrong with some paths, and `only` filters by glob. The paths in `apart`
    share no row with the others.
    """
    leaves, paths, roles = placement.leaves, placement.paths, placement.roles
    pattern = (only or "").strip().strip("/")
    kept = globs.under(pattern, paths) if pattern else range(len(paths))
    places = {info: _place(info) for info in placement.alike}
    states = [
        (places[leaf.info], leaf.tied_to is None, faults.get(leaf.path), leaf.path in apart)
        for leaf in leaves
    ]
    joined: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
    for moment, parameter, name in moments_of(placement) if join_moments else ():
        if states[moment] == states[parameter] and moment in kept and parameter in kept:
            joined[parameter].append((moment, name))
    absorbed = {moment for moments in joined.values() for moment, _ in moments}

    def row_of(members: list[int], kin: list[list[int]]) -> LeafRow:
        first, names = leaves[members[0]], tuple(paths[index] for index in members)
        moments = [moment for index in members for moment in joined.get(index, ())]
        counted = [*members, *(moment for moment, _ in moments)]
        return LeafRow(
            _label(names, [paths[group[0]] for group in kin[:_MOST_KIN]]),
            names,
            first.info,
            roles[members[0]],
            0 if first.tied_to else sum(leaves[index].info.shard_bytes for index in counted),
            first.tied_to,
            tuple(paths[moment] for moment, _ in moments),
            tuple(dict.fromkeys(name for _, name in moments)),
        )

    keys = [
        (leaf.info, state, role, index in absorbed, len(joined.get(index, ())))
        for index, (leaf, state, role) in enumerate(zip(leaves, states, roles, strict=True))
    ]
    templates = folding.templates(paths)
    groups = folding.fold(paths, keys)
    families, kin = defaultdict(list), defaultdict(list)
    for members in groups:
        families[templates[members[0]], leaves[members[0]].shape].append(members)
        kin[templates[members[0]]].append(members)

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
                row = row_of(part, kin[template])
                rows[part[0]] = replace(row, oddity=oddity) if oddity else row
    return list(rows.values()) if fold else [rows[index] for index in sorted(rows)]


def _label(paths: tuple[str, ...], kin: list[str]) -> str:
    """Numbers become `*`, unless that would cover another row, whose first path is in `kin`."""
    starred = folding.label(paths)
    covers_others = any(fnmatchcase(other, starred) and other not in paths for other in kin)
    return folding.label(paths, exact=True) if covers_others else starred


def _place(info: LeafInfo) -> tuple[object, ...]:
    return (info.status, info.mesh, info.spec, info.memory, info.unreduced)
