"""Reading the safetensors headers and the config of a model on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from jaxviz.checkpoints.formats import placement_of
from jaxviz.placement.records import Placement

_ABSENT = (errors.NotASafetensorsRepoError, errors.RepositoryNotFoundError)


def cached(model: str) -> Path | None:
    """The model's weights, or their index, if they have been downloaded to this machine."""
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if isinstance(file := huggingface_hub.try_to_load_from_cache(model, name), str):
            return Path(file)
    return None


def read(model: str) -> Placement:
    with _explaining(model, "model.safetensors or its index"):
        headers = huggingface_hub.get_safetensors_metadata(model).files_metadata
    return placement_of(
        (file, name, tensor.dtype, tensor.shape)
        for file, header in headers.items()
        for name, tensor in header.tensors.items()
    )


def config_file(model: str) -> Path:
    """The model's config.json, downloaded to the hub's cache unless it is there."""
    with _explaining(model, "config.json"):
        return Path(huggingface_hub.hf_hub_download(model, "config.json"))


@contextmanager
def _explaining(model: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"The model {model!r} is gated. Ask for access on its page on the hub, then log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from error
    except _ABSENT as error:
        raise FileNotFoundError(
            f"{model!r} is no local path, and the hub shows no such model with a "
            f"{wanted}. Check the spelling. For a private model, log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.HFValidationError as error:
        raise ValueError(f"{model!r} is not a model id. {error}") from error
    except errors.SafetensorsParsingError as error:
        raise ValueError(f"The model {model!r} has a truncated or corrupt file. {error}") from error
    except Exception as error:  # Its HTTP library, and so the error's type, varies by release.
        raise ConnectionError(
            f"{model!r} is no local path, and it could not be read from the hub "
            f"({type(error).__name__}: {error}). Check the spelling and the connection, or give "
            "the folder of a downloaded copy."
        ) from error
