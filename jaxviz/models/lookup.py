"""Finding the architecture that a user's name for a model stands for."""

from typing import Any

from jaxviz.models.config import CONFIGS, Config, matching_name


def find(model: Any) -> tuple[str, Config]:
    known = matching_name(str(model), CONFIGS)
    if known is None:
        raise ValueError(f"There is no example {model!r}. Choose from {', '.join(CONFIGS)}.")
    return known, CONFIGS[known]
