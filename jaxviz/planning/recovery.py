"""The plan that a placed or annotated tree follows now."""

from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jaxviz.placement import folding
from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.records import Placement
from jaxviz.placement.specs import Entry, trimmed, used_axes
from jaxviz.planning.assignment import specs_by_leaf
from jaxviz.planning.compression import with_specs
from jaxviz.planning.parts import as_mesh
from jaxviz.text import count, listed

if TYPE_CHECKING:
    from jaxviz.planning.plan import Plan


def main_mesh(placement: Placement) -> DeviceMesh | None:
    """The named mesh that most leaves are on."""
    infos = (leaf.info for leaf in placement.leaves)
    meshes = Counter(info.mesh for info in infos if info.mesh and info.mesh.axis_names)
    return meshes.most_common(1)[0][0] if meshes else None


def annotated_axes(placement: Placement) -> list[str]:
    annotations = (info.annotation or () for info in placement.alike)
    return list(dict.fromkeys(axis for names in annotations for axis in used_axes(names)))


def recover(plan: "Plan", placement: Placement) -> tuple["Plan", tuple[str, ...]]:
    """`plan` with the tree's rules, and a sentence on the leaves that no rule can keep in place."""
    found = main_mesh(placement)
    wanted, strays = {}, []
    for index, annotated in specs_by_leaf(plan, placement).items():
        info = placement.leaves[index].info
        if found and info.mesh and info.spec is not None and info.mesh.sizes == found.sizes:
            spec = info.spec if trimmed(info.spec) else ()
        else:
            spec = annotated
            if found and info.holder and info.shape:
                strays.append(placement.paths[index])
        if len(spec) <= len(info.shape):
            wanted[index] = spec
    note = (
        f"{count(len(strays), 'leaf')} outside the main mesh would move onto it: "
        f"{listed(folding.labels(strays))}."
    )
    return with_specs(plan, placement, wanted), (note,) if strays else ()


def mesh_of(placement: Placement, logical: tuple[tuple[str, Entry], ...]) -> DeviceMesh:
    if found := main_mesh(placement):
        return replace(found, real_devices=None)
    # Annotations name axes but give them no size.
    axes = used_axes([target for _, target in logical]) if logical else annotated_axes(placement)
    return as_mesh(dict.fromkeys(axes or ["data"], 1))
