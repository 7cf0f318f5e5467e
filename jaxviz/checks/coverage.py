"""Saying what a check could not see, so that "ok" is never about nothing."""

from collections.abc import Iterator

from jaxviz.checks.report import Finding
from jaxviz.placement.records import Placement
from jaxviz.text import listed

_STAGES = {"Compiled", "Lowered", "Traced"}
# Models keep such leaves beside their arrays, and none of them stands for an array.
_SETTINGS = {"bool", "int", "float", "complex", "str", "bytes", "type", "_ScalarMeta"}
_FUNCTIONS = {"function", "method", "partial", "PjitFunction", "custom_jvp", "custom_vjp", "ufunc"}
_REVEAL = "pass the arrays that it holds, or register its class as a pytree."


def findings(placement: Placement) -> Iterator[Finding]:
    """A warning for a tree with no array, or a note of the objects that may hide some."""
    others = [info for info in placement.alike if info.status == "not-array"]
    kinds = list(dict.fromkeys(info.dtype for info in others))
    opaque = [info for info in others if info.dtype not in _SETTINGS | _FUNCTIONS]
    reasons = " ".join(dict.fromkeys(info.note for info in opaque))
    if len(others) == len(placement.alike):
        held = f"The tree holds only: {listed(kinds)}." if kinds else "The tree is empty."
        fix = _REVEAL if opaque else "pass the arrays themselves, such as the training state."
        if _STAGES.intersection(kinds):
            reasons = "That is a program, not a tree of arrays."
            fix = "pass the arrays that it takes or returns. jv.dry_run examines a program."
        message = f"No array was found, so nothing was checked. {held} {reasons}".rstrip()
        yield Finding("nothing-checked", "warning", (), message, fix)
    elif opaque:
        paths = tuple(path for info in opaque for path in placement.alike[info])
        message = f"Not checked: {listed([info.dtype for info in opaque])}. {reasons}"
        yield Finding("partly-checked", "note", paths, message, f"if it holds arrays, {_REVEAL}")
