"""How one array is cut into shards and spread over a mesh."""

import math
import operator
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from jaxviz.placement.devices import DeviceMesh
from jaxviz.placement.specs import Entries, axes_of, format_spec, padded, trimmed, used_axes, ways

Status = Literal["placed", "host", "unplaced", "invalid", "deleted", "not-array"]
Role = Literal["parameter", "optimizer state", "input", "other"]

_NOWHERE = {"host": "on the host", "not-array": "not an array"}
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def type_text(dtype: str, shape: tuple[int, ...]) -> str:
    for long, short in _SHORT_DTYPES.items():
        dtype = dtype.replace(long, short)
    return f"{dtype}[{','.join(map(str, shape))}]"


class LeafInfo(msgspec.Struct, frozen=True, cache_hash=True, dict=True):
    """All that is known of a leaf but its path. Leaves that are alike share one instance."""

    shape: tuple[int, ...]
    dtype: str
    item_bits: int
    status: Status
    mesh: DeviceMesh | None = None
    spec: Entries | None = None
    unreduced: tuple[str, ...] = ()
    committed: bool = False
    memory: str = "device"
    abstract: bool = False
    annotation: Entries | None = None
    eager: bool = False  # nnx applied the annotation when it made the variable.
    optimizer: bool = False
    note: str = ""
    role: Role | None = None  # Only where a step or the user overrules the guess in roles.py.

    @property
    def holder(self) -> DeviceMesh | None:
        """The mesh whose devices hold the shards, if any do."""
        return self.mesh if self.status == "placed" else None

    @property
    def placeable(self) -> bool:
        return self.status not in ("deleted", "not-array") and self.item_bits > 0

    @cached_property
    def entries(self) -> Entries:
        return padded(self.spec or (), len(self.shape))

    @cached_property
    def shard_counts(self) -> tuple[int, ...]:
        if self.holder is None:
            return (1,) * len(self.shape)
        return tuple(ways(entry, self.holder.sizes) for entry in self.entries)

    @cached_property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(map(operator.floordiv, self.shape, self.shard_counts))

    @property
    def nbytes(self) -> int:
        return self.bytes_of(math.prod(self.shape))

    @cached_property
    def shard_bytes(self) -> int:
        return self.bytes_of(math.prod(self.shard_shape)) if self.holder else 0

    @property
    def device_bytes(self) -> int:
        return self.shard_bytes if self.memory == "device" else 0

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices hold the same values."""
        taken = {*used_axes(self.entries), *self.unreduced}
        sizes = self.holder.sizes if self.holder else {}
        return tuple(axis for axis, size in sizes.items() if axis not in taken and size > 1)

    @cached_property
    def replicas(self) -> int:
        return ways(self.replica_axes, self.holder.sizes) if self.holder else 0

    def bytes_of(self, elements: int) -> int:
        """Types narrower than a byte count as packed."""
        return -(-elements * self.item_bits // 8)

    def shards_at(self, positions: np.ndarray) -> np.ndarray:
        """For each row-major mesh position, the number of its shard along every dimension."""
        shards = np.zeros((len(positions), len(self.shape)), dtype=np.int64)
        if (mesh := self.holder) and mesh.axis_names:
            unravelled = np.unravel_index(positions, mesh.axis_sizes)
            coordinates = dict(zip(mesh.axis_names, unravelled, strict=True))
            for dimension, entry in enumerate(self.entries):
                for axis in axes_of(entry):
                    shards[:, dimension] *= mesh.sizes[axis]
                    shards[:, dimension] += coordinates[axis]
        return shards

    def slices(self, shard: np.ndarray | tuple[int, ...]) -> tuple[slice, ...]:
        """The part of the array in the shard that has these numbers along the dimensions."""
        return tuple(
            slice(int(n) * length, (int(n) + 1) * length) if count > 1 else slice(None)
            for n, length, count in zip(shard, self.shard_shape, self.shard_counts, strict=True)
        )

    @property
    def type_text(self) -> str:
        """Such as "bf16[4096,1024]"."""
        return self.dtype if self.status == "not-array" else type_text(self.dtype, self.shape)

    @property
    def place_text(self) -> str:
        """The spec, or a few words where there is none."""
        return self.describe_place(terse=False)

    def describe_place(self, *, terse: bool) -> str:
        """`terse` leaves out Python's syntax and the commitment, where room is short."""
        if self.spec is not None:
            spec = self.spec if trimmed(self.spec) or not self.holder else ()
            bare = (f"({', '.join(e)})" if isinstance(e, tuple) else e or "–" for e in spec)
            where = (", ".join(bare) or "replicated") if terse else format_spec(spec)
        elif self.mesh is not None:
            where = f"{self.mesh.devices[0]} only"
        else:
            where = _NOWHERE.get(self.status, "unplaced")
        remarks = {
            "deleted": self.status == "deleted",
            "uncommitted": self.status == "placed" and not self.committed and not terse,
            "unreduced": bool(self.unreduced),
            self.memory: self.memory != "device",
        }
        return ", ".join([where, *(remark for remark, applies in remarks.items() if applies)])
