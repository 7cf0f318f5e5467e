"""Reading a safetensors file, or the shards that an index or a folder holds."""

import re
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from jaxviz import limits
from jaxviz.checkpoints import formats
from jaxviz.checkpoints.formats import placement_of
from jaxviz.placement.records import Placement
from jaxviz.text import count, listed

_SHARD = re.compile(r"(.*)-[0-9]+-of-([0-9]+)(.*)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read(path: Path) -> Placement:
    if path.is_dir():
        return _read_folder(path)
    return _read_index(path) if path.suffix == ".json" else _read_files([path])


def _read_folder(folder: Path) -> Placement:
    indexes = sorted(folder.glob(formats.INDEX))
    if len(indexes) > 1:
        names = listed([index.name for index in indexes])
        raise ValueError(f"{folder} holds several checkpoints: {names}. Choose one of these files.")
    if indexes:
        return _read_index(indexes[0])
    files = sorted(folder.glob(formats.FILES))
    sets = [match.groups() for file in files if (match := _SHARD.fullmatch(file.name))]
    for start, total, end in dict.fromkeys(sets):
        if (present := sets.count((start, total, end))) < int(total):
            raise FileNotFoundError(
                f"{folder} is missing shards: it has {present} of the {int(total)} files "
                f"{start}-*-of-{total}{end}. Download or copy the rest."
            )
    return _read_files(files)


def _read_index(index: Path) -> Placement:
    limits.require(index.stat().st_size, limits.FILE_BYTES, "bytes", "Is it the right file?")
    try:
        homes = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"{index} is truncated, or is not a safetensors index ({error}). Choose a whole "
            "model.safetensors.index.json. A saved plan or snapshot opens with jv.load."
        ) from error
    names = sorted(set(homes.values()))
    if missing := [name for name in names if not (index.parent / name).is_file()]:
        raise FileNotFoundError(
            f"{index.parent} is missing {count(len(missing), 'shard')} of the {len(names)} in "
            f"{index.name}: {listed(missing)}. Download or copy the rest."
        )
    found = _read_files([index.parent / name for name in names])
    if absent := sorted(homes.keys() - set(found.paths)):
        raise ValueError(
            f"{index} lists {listed(absent)}, which no shard holds. The index and the shards are "
            "of different saves; download or save the checkpoint again."
        )
    return found


def _read_files(files: list[Path]) -> Placement:
    tensors = []
    for file in files:
        file.open("rb").close()  # The library reports an unreadable file as missing.
        try:
            with safe_open(file, framework="numpy") as opened:
                for name in opened.keys():  # noqa: SIM118 (it is no dict)
                    header = opened.get_slice(name)
                    tensors.append((file.name, name, header.get_dtype(), header.get_shape()))
        except SafetensorError as error:
            raise formats.not_safetensors(file, error) from error
    return placement_of(tensors)
