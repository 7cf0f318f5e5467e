"""Recognising a checkpoint by its files, without its library, and saying why a path is none."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxviz.text import listed

# macOS leaves a hidden "._" twin beside each file that it copies.
FILES, INDEX = "[!.]*.safetensors", "[!.]*.safetensors.index*.json"
# Orbax marks a saved tree, a whole save and a save in progress with these names.
TREE_MARK = "_METADATA"
SAVE_MARK = "_CHECKPOINT_METADATA"
UNFINISHED_MARK = ".orbax-checkpoint-tmp"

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
    marks = (
        TREE_MARK,
        SAVE_MARK,
        f"*/{TREE_MARK}",
        f"*/{SAVE_MARK}",
        f"*/*/{TREE_MARK}",
        f"*{UNFINISHED_MARK}*",
    )
    return UNFINISHED_MARK in folder.name or any(any(folder.glob(mark)) for mark in marks)


def unfinished_error(folder: Path) -> ValueError:
    return ValueError(
        f"{folder} is an unfinished Orbax save: it is still being written, or was interrupted. "
        "Call wait_until_finished() on the checkpointer, or read an earlier step."
    )


def no_checkpoint_error(folder: Path) -> ValueError:
    entries = sorted(folder.iterdir())
    saves = list(filter(holds_orbax, entries))
    if saves and all(UNFINISHED_MARK in save.name for save in saves):
        return unfinished_error(saves[-1])
    other = next((entry for entry in entries if entry.suffix in _FOREIGN), None)
    if other and not saves:
        return ValueError(f"{folder} holds {other.name}, {_FOREIGN[other.suffix]}. {_FOREIGN_FIX}")
    if inner := [x.name for x in entries if x in saves or any(x.glob(FILES))]:
        return ValueError(f"{folder} has its checkpoints in folders: {listed(inner)}. Choose one.")
    return ValueError(
        f"{folder} holds no checkpoint: it has no .safetensors file and no Orbax {TREE_MARK} file, "
        f"but {listed([entry.name for entry in entries]) or 'is empty'}. "
        "Choose the folder that the checkpoint was saved to."
    )


def not_safetensors_error(file: Path, complaint: Exception) -> ValueError:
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


@contextmanager
def needing_extra(name: str, task: str) -> Iterator[None]:
    """Wrap the import of an optional library, so that its absence names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{task} needs {error.name}, which is not installed. "
            f"Install the extra: pip install 'jaxviz-explorer[{name}]'.",
            name=error.name,
        ) from error
