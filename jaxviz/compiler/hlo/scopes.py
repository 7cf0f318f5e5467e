"""What JAX writes in an operation's name, such as "jit(step)/transpose(jvp(mlp))/dot_general"."""

import re
from functools import lru_cache

# Names that JAX gives to its own control flow, and einsum to its subscripts.
_NOT_A_SCOPE = re.compile(
    r"while|body|cond|body_pred|branch_\d+_fun|closed_call|core_call|remat2?|rematted_computation"
    r"|checkpoint|shard_map|scan|custom_[jv][vj]p_call\w*|custom_lin|jaxviz_flops_\d+|.*->.*|"
)
_JIT = re.compile(r"\bp?jit\([^()]*\)")
_TRANSFORMATION = re.compile(r"\b(?:jvp|transpose|vmap|pmap|remat)\(")


def operation(op_name: str) -> str:
    return op_name.rpartition("/")[2].rstrip(")")


@lru_cache(maxsize=4096)
def scope_and_phase(path: str) -> tuple[str, str]:
    """`path` is a name without its last part."""
    phase = ""
    if "transpose(" in path:
        phase = "backward"
    elif "jvp(" in path:
        phase = "forward"
    names: list[str] = []
    for part in _TRANSFORMATION.sub("", _JIT.sub("", path)).split("/"):
        name = part[: len(part) - max(0, part.count(")") - part.count("("))]
        if name == "checkpoint" and phase == "backward":
            names = _without_echo(names)
        if not _NOT_A_SCOPE.fullmatch(name):
            names.append(name)
    return "/".join(names), phase


def _without_echo(names: list[str]) -> list[str]:
    """The backward pass of a `jax.checkpoint` names the scopes around it twice."""
    for length in range(len(names) // 2, 0, -1):
        if names[-length:] == names[-2 * length : -length]:
            return names[:-length]
    return names
