"""Reading the safetensors headers of a model on the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from jaxviz.checkpoints.tensors import placement_of
from jaxviz.placement.records import Placement


def cached(model: str) -> Path | None:
    """The model's weights, or their index, if they have been downloaded to this machine."""
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if isinstance(file := huggingface_hub.try_to_load_from_cache(model, name), str):
            return Path(file)
    return None


def read(model: str) -> Placement:
    try:
        headers = huggingface_hub.get_safetensors_metadata(model).files_metadata
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"The model {model!r} is gated. Ask for access on its page on the hub, then log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.NotASafetensorsRepoError as error:  # Also raised if there is no such model.
        raise FileNotFoundError(
            f"{model!r} is no local path, and the hub shows no such model with a "
            "model.safetensors or its index. Check the spelling. For a private model, log in "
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
    return placement_of(
        (file, name, tensor.dtype, tensor.shape)
        for file, header in headers.items()
        for name, tensor in header.tensors.items()
    )
