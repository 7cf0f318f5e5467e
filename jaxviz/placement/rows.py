"""A placement folded into rows, with the rows that are placed unlike their peers marked."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from jaxviz.placement import folding, globs
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.records import Placement

# A row is an exception when another of its family has this many times its leaves.
_OUTNUMBERED = 3


@dataclass(frozen=True)
class LeafRow:
    label: str
    paths: tuple[str, ...]
    info: LeafInfo
    tied_to: str | None
    oddity: str

    @property
    def device_bytes(self) -> int:
        """What the row takes on each device that holds it."""
        return 0 if self.tied_to else len(self.paths) * self.info.device_bytes


def leaf_rows(
    placement: Placement, faults: Mapping[str, str], *, fold: bool, only: str | None
) -> list[LeafRow]:
    """Repeated layers share a row unless their placement differs.

    `faults` says what is wrong with some paths, and `only` filters by glob.
    """
    leaves, paths = placement.leaves, placement.paths
    groups = folding.fold(paths, ((x.info, x.tied_to is None, faults.get(x.path)) for x in leaves))
    templates = folding.templates(paths)
    kin = Counter(templates[members[0]] for members in groups)
    families = defaultdict(list)
    for members in groups:
        families[templates[members[0]], leaves[members[0]].shape].append(members)
    kept = _filtered(paths, only)
    rows = []
    for (template, _), family in families.items():
        usual = max(family, key=len)
        for members in sorted(family, key=len, reverse=True):
            info, peer = leaves[members[0]].info, leaves[usual[0]].info
            outnumbered = len(members) * _OUTNUMBERED <= len(usual)
            oddity = faults.get(paths[members[0]], "")
            if outnumbered and info.status != "invalid" and _where(info) != _where(peer):
                oddity = oddity or f"Most leaves like it are placed otherwise: {peer.place_text}."
            members = members if kept is None else [index for index in members if index in kept]
            apart = not fold or (oddity and len(members) <= 3 and len(family) > 1)
            for part in [[index] for index in members] if apart else filter(None, [members]):
                names = tuple(paths[index] for index in part)
                label = folding.label(names, exact=kin[template] > 1)
                rows.append((part[0], LeafRow(label, names, info, leaves[part[0]].tied_to, oddity)))
    return [row for _, row in (rows if fold else sorted(rows, key=lambda pair: pair[0]))]


def _where(info: LeafInfo) -> tuple[object, ...]:
    return (info.status, info.mesh, info.spec, info.memory, info.unreduced)


def _filtered(paths: tuple[str, ...], only: str | None) -> set[int] | None:
    """The leaves that a glob matches, with all that lie under a match."""
    if not only or not (pattern := only.strip().rstrip("/")):
        return None
    starts, ends = ("", "*."), ("", "/*", ".*")  # Checkpoints join names with dots.
    return {i for a in starts for z in ends for i in globs.matching(a + pattern + z, paths)}
