"""The snapshot format. Each mesh and info is written once and referred to by number."""

from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import asdict

from jaxviz import limits
from jaxviz.placement import files
from jaxviz.placement.devices import Device, DeviceMesh
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.specs import problems

LeafFields = tuple[str, LeafInfo, str | None]
_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_T = TypeVar("_T")


class _Mesh(files.Record):
    axes: list[files.Axis]
    devices: tuple[Device, ...] | None


class _Info(LeafInfo, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    shape: tuple[_Natural, ...]
    item_bits: _Natural
    mesh: _Natural | None = None  # type: ignore[assignment]


class _Snapshot(files.Record):
    meshes: list[_Mesh]
    infos: list[_Info] = msgspec.field(name="layouts")
    leaves: list[tuple[str, _Natural, str | None]]


def write(path: str | PathLike[str], leaves: Sequence[LeafFields]) -> None:
    infos: dict[LeafInfo, int] = {}
    rows = [(name, infos.setdefault(info, len(infos)), tie) for name, info, tie in leaves]
    meshes: dict[DeviceMesh, int] = {}
    saved_infos = []
    for info in infos:
        number = None if info.mesh is None else meshes.setdefault(info.mesh, len(meshes))
        saved_infos.append(_Info(**{**asdict(info), "mesh": number}))
    saved_meshes = [_Mesh(files.axes_of_mesh(mesh), mesh.real_devices) for mesh in meshes]
    # Version 2 only adds a field. So one reader serves both, and older releases open the rest.
    version = 2 if any(info.role for info in infos) else 1
    files.write(path, files.SNAPSHOT, _Snapshot(saved_meshes, saved_infos, rows), version=version)


def read(document: dict[str, Any]) -> list[LeafFields]:
    saved = msgspec.convert(document, _Snapshot)
    limits.require(len(saved.leaves), limits.LEAVES, "leaves", "Save a part of the tree.")
    meshes = [_mesh(mesh) for mesh in saved.meshes]
    infos = [_info(info, meshes) for info in saved.infos]
    seen: dict[str, LeafFields] = {}
    for path, number, tie in saved.leaves:
        info = _numbered(infos, number, "layout")
        _require(path not in seen, f"two leaves have the path {path!r}")
        _require(
            tie is None or (tie in seen and seen[tie][1].mesh == info.mesh),
            f"{path!r} is tied to {tie!r}, which is no earlier leaf on the same mesh",
        )
        seen[path] = (path, info, tie)
    return list(seen.values())


def _mesh(saved: _Mesh) -> DeviceMesh:
    mesh = files.mesh_of_axes(saved.axes, saved.devices)
    _require(
        saved.devices is None or len(saved.devices) == mesh.size,
        f"a mesh of {mesh.size} devices lists another number of them",
    )
    return mesh


def _info(saved: _Info, meshes: Sequence[DeviceMesh]) -> LeafInfo:
    mesh = None if saved.mesh is None else _numbered(meshes, saved.mesh, "mesh")
    if saved.status == "placed":
        _require(mesh is not None, "a placed leaf has no mesh")
        if faults := problems(saved.shape, saved.spec or (), mesh.sizes if mesh else {}):
            raise msgspec.ValidationError(faults[0].message.rstrip("."))
    return LeafInfo(**{**asdict(saved), "mesh": mesh})


def _numbered(items: Sequence[_T], number: int, noun: str) -> _T:
    _require(number < len(items), f"{noun} {number} is referred to but missing")
    return items[number]


def _require(holds: bool, cause: str) -> None:
    if not holds:
        raise msgspec.ValidationError(cause)
