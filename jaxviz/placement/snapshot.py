"""The snapshot format. Each mesh and info is written once and referred to by number."""

from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from jaxviz import limits
from jaxviz.placement import documents
from jaxviz.placement.devices import Device, DeviceMesh
from jaxviz.placement.specs import LeafInfo, problems

LeafFields = tuple[str, LeafInfo, str | None]
_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Mesh(documents.Record):
    axes: list[documents.Axis]
    devices: tuple[Device, ...] | None


class _Info(LeafInfo, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    shape: tuple[_Natural, ...]
    item_bits: _Natural
    mesh: _Natural | None = None  # type: ignore[assignment]


class Layouts(documents.Record):
    meshes: list[Mesh]
    infos: list[_Info] = msgspec.field(name="layouts")


class Snapshot(Layouts):
    leaves: list[tuple[str, _Natural, str | None]]


def write(path: str | PathLike[str], leaves: Sequence[LeafFields]) -> None:
    saved = pack(leaves)
    # Version 2 only adds a field. So one reader serves both, and older releases open the rest.
    version = 2 if any(info.role for info in saved.infos) else 1
    documents.write(path, documents.SNAPSHOT, saved, version=version)


def read(document: dict[str, Any]) -> list[LeafFields]:
    return unpack(msgspec.convert(document, Snapshot))


def pack(leaves: Sequence[LeafFields]) -> Snapshot:
    infos: dict[LeafInfo, int] = {}
    rows = [(name, infos.setdefault(info, len(infos)), tie) for name, info, tie in leaves]
    layouts = pack_layouts(list(infos))
    return Snapshot(layouts.meshes, layouts.infos, rows)


def unpack(saved: Snapshot) -> list[LeafFields]:
    limits.require(len(saved.leaves), limits.LEAVES, "leaves", "Save a part of the tree.")
    infos = unpack_layouts(saved)
    seen: dict[str, LeafFields] = {}
    for path, number, tie in saved.leaves:
        info = documents.numbered(infos, number, "layout")
        documents.require(path not in seen, f"two leaves have the path {path!r}")
        documents.require(
            tie is None or (tie in seen and seen[tie][1].mesh == info.mesh),
            f"{path!r} is tied to {tie!r}, which is no earlier leaf on the same mesh",
        )
        seen[path] = (path, info, tie)
    return list(seen.values())


def pack_layouts(infos: Sequence[LeafInfo]) -> Layouts:
    meshes: dict[DeviceMesh, int] = {}
    saved = []
    for info in infos:
        number = None if info.mesh is None else meshes.setdefault(info.mesh, len(meshes))
        saved.append(_Info(**{**asdict(info), "mesh": number}))
    return Layouts(list(map(pack_mesh, meshes)), saved)


def unpack_layouts(saved: Layouts, *, may_be_uneven: bool = False) -> list[LeafInfo]:
    """Inside a step, XLA also shards a dimension that does not divide."""
    meshes = list(map(unpack_mesh, saved.meshes))
    infos = []
    for info in saved.infos:
        mesh = None if info.mesh is None else documents.numbered(meshes, info.mesh, "mesh")
        if info.status == "placed":
            documents.require(mesh is not None, "a placed leaf has no mesh")
            for fault in problems(info.shape, info.spec or (), mesh.sizes if mesh else {}):
                is_allowed = may_be_uneven and fault.code == "indivisible"
                documents.require(is_allowed, fault.message.rstrip("."))
        infos.append(LeafInfo(**{**asdict(info), "mesh": mesh}))
    return infos


def pack_mesh(mesh: DeviceMesh) -> Mesh:
    return Mesh(documents.axes_of_mesh(mesh), mesh.real_devices)


def unpack_mesh(saved: Mesh) -> DeviceMesh:
    mesh = documents.mesh_of_axes(saved.axes, saved.devices)
    documents.require(
        saved.devices is None or len(saved.devices) == mesh.size,
        f"a mesh of {mesh.size} devices lists another number of them",
    )
    return mesh
