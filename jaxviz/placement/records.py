"""`Leaf` and `Placement`: the record that every check, figure and widget reads."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from os import PathLike
from types import MappingProxyType
from typing import Any

import numpy as np
from msgspec.structs import replace

from jaxviz.display import Shown
from jaxviz.placement import folding, snapshot
from jaxviz.placement.devices import Device, DeviceMesh, Roster, as_device, display_order
from jaxviz.placement.info import LeafInfo, Status
from jaxviz.placement.roles import roles_of
from jaxviz.placement.specs import Spec
from jaxviz.text import closest, count, size

_PRINTED_ROWS = 60


@dataclass(frozen=True, slots=True, repr=False)
class Leaf(Shown):
    """Where one leaf lives. `tied_to` is the first path of an array that has several."""

    path: str
    info: LeafInfo
    tied_to: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> str:
        return self.info.dtype

    @property
    def status(self) -> Status:
        """Only a "placed" leaf has devices; `note` says why another has none."""
        return self.info.status

    @property
    def note(self) -> str:
        return self.info.note

    @property
    def spec(self) -> Spec | None:
        """One entry per dimension, or None for a leaf that is on no named mesh."""
        return None if self.info.spec is None else Spec(self.info.entries)

    @property
    def committed(self) -> bool:
        return self.info.committed

    @property
    def memory_kind(self) -> str:
        return self.info.memory

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices that hold a tile, in mesh order."""
        return self.info.holder.devices if self.info.holder else ()

    @property
    def shard_shape(self) -> tuple[int, ...] | None:
        return self.info.shard_shape if self.info.holder else None

    @property
    def shard_bytes(self) -> int:
        return self.info.shard_bytes

    @property
    def nbytes(self) -> int:
        """The size of one whole copy."""
        return self.info.nbytes

    def index(self, device: Any) -> tuple[slice, ...]:
        """The part of the array on `device`, which is a `Device` or a JAX device."""
        device, mesh = as_device(device), self.info.holder
        if mesh is None or device not in mesh.positions:
            raise KeyError(f"{self.path} is not on {device}. Choose one of leaf.devices.")
        return self.info.slices(self.info.shards_at(np.array([mesh.positions[device]]))[0])

    def __repr__(self) -> str:
        info = self.info
        holder = info.holder
        detail = f"{size(self.shard_bytes)} each on {holder.roster}" if holder else self.note
        return f"{self.path}  {info.type_text}  {info.place_text}  {detail}".rstrip()


@dataclass(frozen=True, eq=False, repr=False)
class Placement(Shown):
    """Where every leaf of a tree lives, in tree order."""

    leaves: tuple[Leaf, ...]

    def __getitem__(self, path: str) -> Leaf:
        if path not in self.by_path:
            near = closest(str(path), self.paths[:2000])
            hint = f"Did you mean {near!r}?" if near else "See .leaves for the paths."
            raise KeyError(f"No leaf has the path {path!r}. {hint}")
        return self.by_path[path]

    def __contains__(self, path: object) -> bool:
        return path in self.by_path

    def __iter__(self) -> Iterator[Leaf]:
        return iter(self.leaves)

    def __len__(self) -> int:
        return len(self.leaves)

    def __eq__(self, other: object) -> bool:
        """In this comparison a planned device stands for the real one at its mesh position."""
        if not isinstance(other, Placement):
            return NotImplemented
        if self.planned != other.planned:
            return self._without_devices() == other._without_devices()
        return self.leaves == other.leaves

    def __hash__(self) -> int:
        return hash(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.leaves,)

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """Every device that holds something, by platform, host and id."""
        devices = {device for mesh in self.bytes_per_mesh for device in mesh.devices}
        return tuple(sorted(devices, key=display_order))

    @cached_property
    def bytes_per_device(self) -> Mapping[Device, int]:
        """Device memory only, with tied arrays counted once."""
        totals = dict.fromkeys(self.devices, 0)
        for mesh, nbytes in self.bytes_per_mesh.items():
            for device in mesh.devices:
                totals[device] += nbytes
        return MappingProxyType(totals)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a snapshot that `jv.load` opens on any machine."""
        snapshot.write(path, [(leaf.path, leaf.info, leaf.tied_to) for leaf in self.leaves])

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(leaf.path for leaf in self.leaves)

    @cached_property
    def alike(self) -> dict[LeafInfo, list[str]]:
        """The paths that share each record, so that work is done once for all of them."""
        paths = defaultdict(list)
        for leaf in self.leaves:
            paths[leaf.info].append(leaf.path)
        return dict(paths)

    @cached_property
    def roles(self) -> tuple[str, ...]:
        return roles_of(self.paths, (leaf.info for leaf in self.leaves))

    @cached_property
    def by_path(self) -> dict[str, Leaf]:
        return dict(zip(self.paths, self.leaves, strict=True))

    @cached_property
    def roster(self) -> Roster:
        meshes = list(self.bytes_per_mesh)
        is_one_plan = len(meshes) == 1 and meshes[0].planned
        return meshes[0].roster if is_one_plan else Roster.of(self.devices)

    @cached_property
    def positions(self) -> dict[Device, int]:
        return {device: position for position, device in enumerate(self.devices)}

    @cached_property
    def bytes_per_mesh(self) -> dict[DeviceMesh, int]:
        totals: Counter[DeviceMesh] = Counter()
        uses = Counter(leaf.info for leaf in self.leaves if leaf.tied_to is None)
        for info, number in uses.items():
            if info.holder:
                totals[info.holder] += number * info.device_bytes
        return totals

    @property
    def whole_bytes(self) -> int:
        """One copy of every array."""
        return sum(leaf.nbytes for leaf in self.leaves if leaf.tied_to is None)

    @property
    def planned(self) -> bool:
        return any(mesh.planned for mesh in self.bytes_per_mesh)

    def _without_devices(self) -> list[Leaf]:
        @cache
        def stripped(info: LeafInfo) -> LeafInfo:
            mesh = info.mesh and replace(info.mesh, real_devices=None)
            return replace(info, mesh=mesh, abstract=False, annotation=None)

        return [Leaf(leaf.path, stripped(leaf.info), leaf.tied_to) for leaf in self.leaves]

    def __repr__(self) -> str:
        amount = f"{size(self.whole_bytes)} in all"
        if self.devices:
            amount = f"at most {size(max(self.bytes_per_device.values()))} a device"
        lines = [f"{count(len(self), 'leaf')} on {self.roster}; {amount}"]
        groups = folding.fold(self.paths, [leaf.info for leaf in self.leaves])
        for members in groups[:_PRINTED_ROWS]:
            info = self.leaves[members[0]].info
            label = folding.label(tuple(self.paths[member] for member in members))
            held = size(len(members) * info.shard_bytes) if info.holder else info.note
            lines.append(f"  {label}  {len(members)} × {info.type_text}  {info.place_text}  {held}")
        if len(groups) > _PRINTED_ROWS:
            lines.append(f"  and {count(len(groups) - _PRINTED_ROWS, 'more row')}; see .leaves")
        return "\n".join(lines)


def load_snapshot(document: dict[str, Any]) -> Placement:
    return Placement(tuple(Leaf(*fields) for fields in snapshot.read(document)))
