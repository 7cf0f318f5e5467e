"""What the formats share, without their libraries: recognising them, and tensors as leaves."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from jaxviz.placement.records import Leaf, Placement
from jaxviz.placement.roles import names_optimizer
from jaxviz.placement.specs import LeafInfo
from jaxviz.text import listed

# macOS leaves a hidden "._" twin beside each file that it copies.
FILES, INDEX = "[!.]*.safetensors", "[!.]*.safetensors.index*.json"
# Orbax marks a saved tree, a whole save and a save in progress with these names.
TREE, SAVE, UNFINISHED = "_METADATA", "_CHECKPOINT_METADATA", ".orbax-checkpoint-tmp"

_FOREIGN = {
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), "a PyTorch file"),
    **dict.fromkeys((".npz", ".npy"), "a NumPy file"),
    **dict.fromkeys((".pkl", ".pickle"), "a pickle"),
    **dict.fromkeys((".h5", ".keras"), "a Keras file"),
    ".msgpack": "a Flax msgpack file",
    ".eqx": "an Equinox file",
    ".gguf": "a GGUF file",
    ".onnx": "an ONNX file",
}
SUFFIXES = {".safetensors", ".json", *_FOREIGN}
_STARTS = {
    b"PK\x03\x04": "a zip archive, as PyTorch and NumPy write",
    b"\x93NUMPY": "a NumPy file",
    b"GGUF": "a GGUF file",
    b"<!doctype": "a web page",
    b"<!DOCTYPE": "a web page",
}
_FOREIGN_FIX = (
    "Only Orbax and safetensors are read. Convert it to one of those, or load it with its own "
    "library and call jv.inspect(tree)."
)


def holds_orbax(folder: Path) -> bool:
    """Whether `folder` is one saved tree, a step or a manager's root, finished or not."""
    marks = (TREE, SAVE, f"*/{TREE}", f"*/{SAVE}", f"*/*/{TREE}", f"*{UNFINISHED}*")
    return UNFINISHED in folder.name or any(any(folder.glob(mark)) for mark in marks)


def unfinished(folder: Path) -> ValueError:
    return ValueError(
        f"{folder} is an unfinished Orbax save: it is still being written, or was interrupted. "
        "Call wait_until_finished() on the checkpointer, or read an earlier step."
    )


def no_checkpoint(folder: Path) -> ValueError:
    entries = sorted(folder.iterdir())
    saves = list(filter(holds_orbax, entries))
    if saves and all(UNFINISHED in save.name for save in saves):
        return unfinished(saves[-1])
    other = next((entry for entry in entries if entry.suffix in _FOREIGN), None)
    if other and not saves:
        return ValueError(f"{folder} holds {other.name}, {_FOREIGN[other.suffix]}. {_FOREIGN_FIX}")
    if inner := [x.name for x in entries if x in saves or any(x.glob(FILES))]:
        return ValueError(f"{folder} has its checkpoints in folders: {listed(inner)}. Choose one.")
    return ValueError(
        f"{folder} holds no checkpoint: it has no .safetensors file and no Orbax {TREE} file, "
        f"but {listed([entry.name for entry in entries]) or 'is empty'}. "
        "Choose the folder that the checkpoint was saved to."
    )


def not_safetensors(file: Path, complaint: Exception) -> ValueError:
    """An error that names the real cause. The library says much the same of every bad file."""
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return ValueError(
            f"{file} is a Git LFS pointer, not the weights. "
            "Run `git lfs pull` in its repository, or give the model's id on the hub."
        )
    if not start:
        return ValueError(f"{file} is empty: it was truncated. Download or save it again.")
    kind = next((kind for mark, kind in _STARTS.items() if start.startswith(mark)), None)
    has_header = start[8:10] == b'{"'
    if not has_header and (kind := _FOREIGN.get(file.suffix, kind)):
        return ValueError(f"{file} is not a safetensors file but {kind}. {_FOREIGN_FIX}")
    if "unknown variant" in str(complaint):
        return ValueError(
            f"{file} has a dtype that safetensors does not know ({complaint}). Upgrade safetensors."
        )
    if has_header or (len(start) < 10 and file.suffix == ".safetensors"):
        return ValueError(
            f"{file} is truncated or corrupt ({complaint}). Download or save it again."
        )
    return ValueError(
        f"{file} is not a safetensors file ({complaint}). "
        "Choose a .safetensors file, or the folder of an Orbax checkpoint."
    )


# JAX's name and the bits of an element. The libraries give only the code without reading values.
_DTYPES = {
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F4": ("float4_e2m1fn", 4),
}

Tensor = tuple[str, str, str, Sequence[int]]  # Its file, name, dtype and shape.


def placement_of(tensors: Iterable[Tensor]) -> Placement:
    """Names keep their dots, so that a plan also fits the dict that safetensors loads."""

    @cache
    def info(dtype: str, shape: tuple[int, ...], optimizer: bool) -> LeafInfo:
        return LeafInfo(shape, *_DTYPES[dtype], "unplaced", abstract=True, optimizer=optimizer)

    files: dict[str, str] = {}
    found = []
    for file, name, dtype, shape in tensors:
        if files.setdefault(name, file) != file:
            raise ValueError(
                f"{name!r} is in both {files[name]} and {file}, so they are not shards of one "
                "checkpoint. Choose one file."
            )
        if dtype not in _DTYPES:
            raise ValueError(
                f"{name!r} in {file} has the unknown dtype {dtype!r}. Upgrade jaxviz-explorer."
            )
        found.append(Leaf(name, info(dtype, tuple(shape), names_optimizer(name))))
    return Placement(tuple(found), {name: name for name in files})
