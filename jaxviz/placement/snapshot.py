"""The snapshot format. Each mesh and layout is written once and referred to by number."""

from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import asdict

from jaxviz import _limits
from jaxviz.placement import files
from jaxviz.placement.devices import Device, DeviceMesh
from jaxviz.placement.layouts import Layout, Status
from jaxviz.placement.specs import Entries, problems

LeafFields = tuple[str, Layout, str | None]
_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_T = TypeVar("_T")


class _Mesh(files.Record):
    axes: list[files.Axis]
    devices: tuple[Device, ...] | None


class _Layout(files.Record):
    shape: tuple[_Natural, ...]
    dtype: str
    item_bits: _Natural
    status: Status
    mesh: _Natural | None = None
    spec: Entries | None = None
    unreduced: tuple[str, ...] = ()
    committed: bool = False
    memory: str = "device"
    abstract: bool = False
    annotation: Entries | None = None
    eager: bool = False
    optimizer: bool = False
    note: str = ""


class _Snapshot(files.Record):
    meshes: list[_Mesh]
    layouts: list[_Layout]
    leaves: list[tuple[str, _Natural, str | None]]


def write(path: str | PathLike[str], leaves: Sequence[LeafFields]) -> None:
    layouts: dict[Layout, int] = {}
    rows = [(name, layouts.setdefault(layout, len(layouts)), tie) for name, layout, tie in leaves]
    meshes: dict[DeviceMesh, int] = {}
    saved_layouts = []
    for layout in layouts:
        fields = {name: getattr(layout, name) for name in _Layout.__struct_fields__}
        fields["mesh"] = layout.mesh and meshes.setdefault(layout.mesh, len(meshes))
        saved_layouts.append(_Layout(**fields))
    saved_meshes = [
        _Mesh(list(map(files.Axis, m.axis_names, m.axis_sizes, m.axis_types)), m.real_devices)
        for m in meshes
    ]
    files.write(path, files.SNAPSHOT, _Snapshot(saved_meshes, saved_layouts, rows))


def read(document: dict[str, Any]) -> list[LeafFields]:
    saved = msgspec.convert(document, _Snapshot)
    _limits.require(len(saved.leaves), _limits.LEAVES, "leaves", "Save a part of the tree.")
    meshes = [_mesh(mesh) for mesh in saved.meshes]
    layouts = [_layout(layout, meshes) for layout in saved.layouts]
    seen: dict[str, LeafFields] = {}
    for path, number, tie in saved.leaves:
        layout = _numbered(layouts, number, "layout")
        _require(path not in seen, f"two leaves have the path {path!r}")
        _require(
            tie is None or (tie in seen and seen[tie][1].mesh == layout.mesh),
            f"{path!r} is tied to {tie!r}, which is no earlier leaf on the same mesh",
        )
        seen[path] = (path, layout, tie)
    return list(seen.values())


def _mesh(saved: _Mesh) -> DeviceMesh:
    mesh = DeviceMesh(
        tuple(axis.name for axis in saved.axes),
        tuple(axis.size for axis in saved.axes),
        tuple(axis.type for axis in saved.axes),
        saved.devices,
    )
    _require(len(mesh.sizes) == len(saved.axes), "a mesh repeats an axis name")
    _require(
        saved.devices is None or len(saved.devices) == mesh.size,
        f"a mesh of {mesh.size} devices lists another number of them",
    )
    return mesh


def _layout(saved: _Layout, meshes: Sequence[DeviceMesh]) -> Layout:
    mesh = None if saved.mesh is None else _numbered(meshes, saved.mesh, "mesh")
    if saved.status == "placed":
        _require(mesh is not None, "a placed leaf has no mesh")
        for problem in problems(saved.shape, saved.spec or (), mesh.sizes if mesh else {}):
            _require(False, problem.message.rstrip("."))
    return Layout(**{**asdict(saved), "mesh": mesh})


def _numbered(items: Sequence[_T], number: int, noun: str) -> _T:
    _require(number < len(items), f"{noun} {number} is referred to but missing")
    return items[number]


def _require(holds: bool, cause: str) -> None:
    if not holds:
        raise msgspec.ValidationError(cause)
