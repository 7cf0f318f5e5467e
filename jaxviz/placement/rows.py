"""A placement folded into rows, with the rows that are placed unlike their peers marked."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from jaxviz.placement import folding, globs
from jaxviz.placement.devices import Device, DeviceMesh, Roster
from jaxviz.placement.layouts import Layout
from jaxviz.placement.records import Placement

# A row is an exception when another of its family has this many times its leaves.
_OUTNUMBERED = 3


@dataclass(frozen=True)
class LeafRow:
    label: str
    paths: tuple[str, ...]
    layout: Layout
    tied_to: str | None
    oddity: str

    @property
    def device_bytes(self) -> int:
        """What the row takes on each device that holds it."""
        return 0 if self.tied_to else len(self.paths) * self.layout.device_bytes


def leaf_rows(placement: Placement, *, fold: bool = True, only: str | None = None) -> list[LeafRow]:
    """Repeated layers share a row unless their placement differs. `only` filters by glob."""
    leaves, paths = placement.leaves, placement._paths
    groups = folding.fold(paths, [(leaf._layout, leaf.tied_to is None) for leaf in leaves])
    templates = folding.templates(paths)
    kin = Counter(templates[members[0]] for members in groups)
    families = defaultdict(list)
    for members in groups:
        families[templates[members[0]], leaves[members[0]].shape].append(members)
    kept = _filtered(paths, only)
    strays = _stray_meshes(placement, groups)
    rows = []
    for (template, _), family in families.items():
        usual = max(family, key=len)
        for members in sorted(family, key=len, reverse=True):
            layout, peer = leaves[members[0]]._layout, leaves[usual[0]]._layout
            outnumbered = len(members) * _OUTNUMBERED <= len(usual)
            oddity = _oddity(layout, peer if outnumbered else layout, strays)
            members = members if kept is None else [index for index in members if index in kept]
            apart = not fold or (oddity and len(members) <= 3 and len(family) > 1)
            for part in [[index] for index in members] if apart else filter(None, [members]):
                names = tuple(paths[index] for index in part)
                label = folding.label(names, exact=kin[template] > 1)
                rows.append(
                    (part[0], LeafRow(label, names, layout, leaves[part[0]].tied_to, oddity))
                )
    return [row for _, row in (rows if fold else sorted(rows, key=lambda pair: pair[0]))]


def _oddity(layout: Layout, peer: Layout, strays: dict[DeviceMesh | None, str]) -> str:
    if layout.status == "deleted":
        return layout.note
    if layout.status in ("invalid", "not-array"):
        return ""
    if _where(layout) != _where(peer):
        return f"Most leaves like it are placed otherwise: {peer.place_text}."
    # Step counters are left wherever init made them, and JAX moves them as needed.
    is_loose_scalar = not layout.shape and not (layout.holder and layout.committed)
    return "" if is_loose_scalar else strays.get(layout.holder, "")


def _where(layout: Layout) -> tuple[object, ...]:
    return (layout.status, layout.mesh, layout.spec, layout.memory, layout.unreduced)


def _filtered(paths: tuple[str, ...], only: str | None) -> set[int] | None:
    """The leaves that a glob matches, with all that lie under a match."""
    if not only or not (pattern := only.strip().rstrip("/")):
        return None
    return {*globs.matching(pattern, paths), *globs.matching(f"{pattern}/*", paths)}


def _stray_meshes(placement: Placement, groups: list[list[int]]) -> dict[DeviceMesh | None, str]:
    """A remark for each mesh (None for no device) that is not where most arrays are."""
    on_mesh: Counter[DeviceMesh | None] = Counter()
    for members in groups:
        layout = placement.leaves[members[0]]._layout
        if layout.placeable and layout.status != "invalid":
            on_mesh[layout.holder] += len(members) if layout.shape else 0
    if len(on_mesh) < 2:
        return {}
    on_devices: Counter[tuple[Device, ...]] = Counter()
    for mesh, number in on_mesh.items():
        on_devices[mesh.devices if mesh else ()] += number
    [(usual, number)] = on_devices.most_common(1)
    if not usual or 2 * number <= on_devices.total():
        return {}
    remarks = {}
    for mesh in on_mesh:
        if (devices := mesh.devices if mesh else ()) != usual:
            reordered = set(devices) == set(usual)
            where = "these devices in another order" if reordered else Roster.of(usual)
            remarks[mesh] = f"Most arrays are on {where}."
    return remarks
