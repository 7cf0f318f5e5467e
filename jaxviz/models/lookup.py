"""Finding the architecture that a name, a hub id, a config.json or a dict stands for."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from jaxviz import limits
from jaxviz.checkpoints.locate import HUB, is_model_id, needing_extra
from jaxviz.models import families
from jaxviz.models.config import CONFIGS, Config, matching_name
from jaxviz.placement.files import without_repeats
from jaxviz.text import closest

_LARGEST_FILE = 2**20
_HUB_PAGE = "https://huggingface.co/"


def find(model: Any) -> tuple[str, Config]:
    """A name to show, and the architecture."""
    if isinstance(model, Mapping):
        return f"a {families.family_of(model)} config", families.read(model)
    if not isinstance(model, str | PathLike):
        raise TypeError(
            "The model must be an example's name, a hub id, the path of a config.json or its "
            f"dict, not a {type(model).__name__}. For a step of your own, use jv.Step."
        )
    if isinstance(model, PathLike):
        return str(model), _read_file(Path(model), str(model))
    name = model.strip().strip("'\"")
    limits.require(len(name), limits.TYPED_CHARACTERS, "characters", "Give a name, path or dict.")
    is_bare = Path(name).name == name
    if is_bare and (known := matching_name(name, CONFIGS)):
        return known, CONFIGS[known]
    if name.startswith((HUB, _HUB_PAGE)) or is_model_id(name):
        name = name.removeprefix(HUB).removeprefix(_HUB_PAGE).rstrip("/")
        return name, _read_file(_downloaded(name), name)
    if not name or (is_bare and not name.endswith(".json") and not Path(name).exists()):
        raise ValueError(
            f"There is no example {name!r}.{_nearest_example(name)} Choose from "
            f"{', '.join(CONFIGS)}. Or give a hub id such as 'Qwen/Qwen3-4B', or a config.json."
        )
    return name, _read_file(Path(name), name)


def _downloaded(model: str) -> Path:
    with needing_extra("hub", f"{model!r} is no local path, and reading it from the hub"):
        from jaxviz.checkpoints import hub
    try:
        return hub.config_file(model)
    except OSError as error:
        raise type(error)(f"{error}{_nearest_example(model.partition('/')[2])}") from error


def _nearest_example(name: str) -> str:
    near = closest(name, CONFIGS)
    return f" The nearest example's name is {near!r}." if near else ""


def _read_file(path: Path, name: str) -> Config:
    path = path.expanduser()
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(
            f"There is no file {file.absolute()}. Give a config.json or its folder. For a model "
            f"on the hub, write '{HUB}owner/name'."
        )
    limits.require(file.stat().st_size, _LARGEST_FILE, "bytes", "Give the model's config.json.")
    try:
        fields = json.loads(file.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{name} is no config.json: it does not hold one object of fields.")
    try:
        return families.read(fields)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
