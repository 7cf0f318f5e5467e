"""Reading the metadata of an Orbax checkpoint, with the shardings that it was saved under."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from msgspec.structs import replace

from jaxviz.checkpoints import formats
from jaxviz.placement import reader, trees
from jaxviz.placement.devices import SAVED, Device, DeviceMesh
from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.specs import LeafInfo


def read_orbax(folder: Path) -> Placement:
    """Read one saved tree, a step, or the latest finished step under a manager's root."""
    folder = folder.resolve()
    if not _is_save(folder):
        folder = _latest_step(folder)
    if not _is_finished(folder) or formats.UNFINISHED_MARK in folder.parent.name:
        raise formats.unfinished_error(folder)
    tree = _read_tree(folder) if _is_tree(folder) else _read_items(folder)
    distinct: dict[LeafInfo, LeafInfo] = {}
    items = trees.flatten(_unboxed(tree))[0]
    infos = ((item.path, _leaf_info(item)) for item in items)
    leaves = tuple(Leaf(path, distinct.setdefault(info, info)) for path, info in infos)
    outline = jax.tree.unflatten(jax.tree.structure(tree), [item.path for item in items])
    return Placement(leaves, outline)


def _is_save(folder: Path) -> bool:
    if (folder / formats.TREE_MARK).exists() or (folder / formats.SAVE_MARK).exists():
        return True
    # Older releases mark only the items of a step.
    items = [file.parent for file in folder.glob(f"*/{formats.TREE_MARK}")]
    steps = _steps(folder)
    stand_alone = any(item in steps or (item / formats.SAVE_MARK).exists() for item in items)
    return formats.UNFINISHED_MARK in folder.name or (bool(items) and not stand_alone)


def _is_tree(folder: Path) -> bool:
    """A tree that has lost its metadata still counts, so that reading it reports the loss."""
    return any(
        (folder / mark).exists() for mark in (formats.TREE_MARK, "_sharding", "manifest.ocdbt")
    )


def _is_finished(save: Path) -> bool:
    if formats.UNFINISHED_MARK in save.name:
        return False
    if (save / "commit_success.txt").exists() or not (save / formats.SAVE_MARK).exists():
        return True
    # A save to a bucket has its final name from the start.
    with _reading(save):
        return ocp.metadata.get_step_metadata(save).commit_timestamp_nsecs is not None


def _steps(root: Path) -> list[Path]:
    """The folders that Orbax takes for steps, the latest first."""
    steps = map(Path, ocp.utils.checkpoint_steps_paths(root))
    return sorted(steps, key=lambda step: -ocp.utils.step_from_checkpoint_name(step.name))


def _latest_step(root: Path) -> Path:
    steps = list(filter(formats.holds_orbax, _steps(root)))
    if len({step.name.rpartition("_")[0] for step in steps}) == 1:  # They share one prefix.
        latest = next(filter(_is_finished, steps), steps[0])
        if _is_save(latest):
            return latest
    raise formats.no_checkpoint_error(root)


def _read_items(step: Path) -> Any:
    """Items that are not trees, such as JSON or a data iterator, have no leaves to show."""
    items = {
        folder.name: _read_tree(folder) for folder in sorted(step.iterdir()) if _is_tree(folder)
    }
    # Orbax makes up a name for a tree that was given none, and drops it on restoring.
    made_up = ("state", "pytree") if _is_v1(step) else ("default",)
    return items.popitem()[1] if len(items) == 1 and next(iter(items)) in made_up else items


def _is_v1(step: Path) -> bool:
    """A save by v1's `training.Checkpointer` lacks the mark, but names v1's handlers."""
    if (step / "orbax.checkpoint").exists():
        return True
    if not (step / formats.SAVE_MARK).exists():
        return False
    with _reading(step):
        return ".v1." in str(ocp.metadata.get_step_metadata(step).item_handlers)


def _read_tree(folder: Path) -> Any:
    # Use the handler directly: a Checkpointer hides errors, and starts JAX's backend, after which
    # jv.setup() is too late. The handler starts it too unless this option is given.
    handler = ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
    with _reading(folder), closing(handler):
        return handler.metadata(epath.Path(folder)).tree


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # Orbax lets through whatever its parsers raise.
        cause = str(error).partition(" [")[0]  # TensorStore appends pages of context.
        raise ValueError(
            f"The Orbax checkpoint {folder} is truncated, corrupt or missing files "
            f"({type(error).__name__}: {cause}). Copy the whole folder again, or read another step."
        ) from error


def _unboxed(node: Any) -> Any:
    """Orbax saves a Flax variable as a dict of one "value", which paths leave out."""

    def child(x: Any) -> Any:
        is_box = isinstance(x, dict) and list(x) == ["value"]
        holds_array = is_box and isinstance(x["value"], ocp.metadata.Metadata)
        return x["value"] if holds_array else _unboxed(x)

    if isinstance(node, dict):
        return {key: child(x) for key, x in node.items()}
    return [child(x) for x in node] if isinstance(node, list | tuple) else node


def _leaf_info(item: trees.TreeLeaf) -> LeafInfo:
    saved = item.value
    if getattr(saved, "dtype", None) is None:
        kind = "str" if isinstance(saved, ocp.metadata.StringMetadata) else "object"
        return LeafInfo((), kind, 0, "not-array", note="The checkpoint holds no array here.")
    bits, optimizer = reader.item_bits(saved.dtype), item.context.optimizer
    info = LeafInfo(tuple(saved.shape), str(saved.dtype), bits, "unplaced")
    info = replace(info, abstract=True, optimizer=optimizer)
    sharding = saved.sharding
    if isinstance(sharding, ocp.metadata.NamedShardingMetadata):
        info = replace(info, committed=True)
        return reader.on_named_mesh(info, _saved_mesh(sharding), sharding.partition_spec)
    if isinstance(sharding, ocp.metadata.SingleDeviceShardingMetadata):
        # Such as "cuda:1" or "TPU_1(process=0,(1,0,0,0))".
        number = re.search(r"[0-9]+", sharding.device_str)
        lone = DeviceMesh((), (), (), _saved_devices((int(number[0]) if number else 0,)))
        # Orbax does not save commitment. If it were assumed, every optax counter would be an error.
        note = f"Saved from {sharding.device_str}."
        return replace(info, status="placed", mesh=lone, note=note)
    # Only a JAX array is written shard by shard, and each of those is saved with its sharding.
    if saved.storage and saved.storage.write_shape is not None:
        return replace(
            info, note="Its sharding is unknown: the checkpoint's _sharding file is lost."
        )
    return info


def _saved_mesh(sharding: Any) -> DeviceMesh:
    names, sizes = tuple(sharding.axis_names), tuple(map(int, sharding.shape))
    types = tuple(kind.name for kind in getattr(sharding, "axis_types", None) or ())
    mesh = DeviceMesh(names, sizes, types or ("Auto",) * len(names))
    grid = sharding.device_mesh
    ids = (device.id for device in np.ravel(grid.mesh)) if grid else range(mesh.size)
    return replace(mesh, real_devices=_saved_devices(tuple(ids)))


@lru_cache(maxsize=4)  # Orbax repeats the whole mesh for every leaf.
def _saved_devices(ids: tuple[int, ...]) -> tuple[Device, ...]:
    return tuple(Device(id, SAVED) for id in ids)
