"""Flax annotations that no longer describe their arrays."""

from collections.abc import Iterator

from jaxviz.checks.report import Finding
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.specs import Entries, axes_of, entry_of, trimmed, used_axes
from jaxviz.text import count

_STACKED = (
    "when stacking layers with vmap or scan, name the new dimension: "
    "transform_metadata={nnx.PARTITION_NAME: None}, or metadata_params in linen."
)
_MOVED = (
    "before nnx.update, jax.device_put the value to the annotated sharding. If the array is where "
    "it should be, correct the annotation, since Flax also applies it to optimizer state."
)


def findings(alike: dict[LeafInfo, list[str]]) -> Iterator[Finding]:
    mesh_axes = {axis for info in alike if info.holder for axis in info.holder.axis_names}
    for info, paths in alike.items():
        names, rank = info.annotation, len(info.shape)
        # Optimizer state copies its parameter's annotation, whatever its own shape.
        if names is None or info.optimizer or not used_axes(names) or not info.placeable:
            continue
        disagrees = _disagrees(info, names, mesh_axes)
        if len(names) > rank or (len(names) < rank and (len(names) > 1 or disagrees)):
            message = (
                f"The annotation {names} describes {count(len(names), 'dimension')}, "
                f"but {info.type_text} has {rank}."
            )
            yield Finding("annotation-mismatch", "warning", tuple(paths), message, _STACKED)
        elif disagrees:
            message = f"The annotation is {names}, but the array is {info.place_text}."
            yield Finding("annotation-mismatch", "warning", tuple(paths), message, _MOVED)


def _disagrees(info: LeafInfo, names: Entries, mesh_axes: set[str]) -> bool:
    """Only names of mesh axes are judged. The rules for logical names are not in the tree."""
    mesh, axes = info.holder, set(used_axes(names))
    if mesh is None or info.spec is None:
        return info.status != "unplaced" and (info.eager or axes <= mesh_axes)

    def splits(axis: str) -> bool:
        return mesh.sizes[axis] > 1

    def effective(spec: Entries) -> Entries:
        return trimmed([entry_of(filter(splits, axes_of(entry))) for entry in spec])

    return axes <= set(mesh.sizes) and effective(names) != effective(info.spec)
