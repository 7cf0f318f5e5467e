"""What a leaf is for. Presets, checks and figures all go by this one definition."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache

from msgspec.structs import replace

from jaxviz.placement.specs import LeafInfo

ROLES = PARAMETER, OPTIMIZER, INPUT, OTHER = "parameter", "optimizer state", "input", "other"

# These three search a path with a slash put before it, since a literal start is faster to find.
# A state restored as plain dicts has lost optax's types, but not its names.
_OPTIMIZER_PATH = re.compile(r"/(opt|optim|optimizer|opt_state|optimizer_state)/")
# "batch" counts at any depth, and the other names only at the top.
_INPUT_PATH = re.compile(r"/((?<=\A/)(inputs?|labels?|targets?|x|y)|batch)(/|\Z)")
_OTHER_PATH = re.compile(r"/(batch_stats|(\w+_)?cache|cached_\w+|grads|ema\w*)(/|\Z)")

_WEIGHT_PATH = re.compile(r"/(kernel|bias|weight|scale|embedding)\Z")
_OTHER_DTYPE = re.compile(r"u?int(32|64)|bool|key<.*")


def names_optimizer(path: str) -> bool:
    return _OPTIMIZER_PATH.search(f"/{path}") is not None


def names_weight(path: str) -> bool:
    return _WEIGHT_PATH.search(path) is not None


def is_counter(info: LeafInfo) -> bool:
    """Whether the leaf is a scalar, or has a dtype that no weight has."""
    return not info.shape or _OTHER_DTYPE.fullmatch(info.dtype) is not None


def roles_of(paths: tuple[str, ...], infos: Iterable[LeafInfo]) -> tuple[str, ...]:
    return tuple(map(cache(_role), infos, _named_roles(paths)))


def as_role(text: object) -> str:
    role = " ".join(str(text).lower().split())
    if role not in ROLES:
        raise ValueError(f"{text!r} is not a role. Choose from {', '.join(map(repr, ROLES))}.")
    return role


def with_role(info: LeafInfo, path: str, role: str) -> LeafInfo:
    """`info` for a leaf that has `role`. It states the role only if the guess is another."""
    info = replace(info, role=None, optimizer=role == OPTIMIZER)
    return info if _role(info, _named_role(path)) == role else replace(info, role=role)


def _role(info: LeafInfo, named: str) -> str:
    if info.role:
        return info.role
    if info.optimizer:
        return OPTIMIZER
    if named == PARAMETER and is_counter(info):
        return OTHER
    return named


@lru_cache(maxsize=2)  # Every edit in the explorer asks about the same paths.
def _named_roles(paths: tuple[str, ...]) -> list[str]:
    return list(map(_named_role, paths))


def _named_role(path: str) -> str:
    if _INPUT_PATH.search(f"/{path}") and not names_weight(path):
        return INPUT
    return OTHER if _OTHER_PATH.search(f"/{path}") else PARAMETER
