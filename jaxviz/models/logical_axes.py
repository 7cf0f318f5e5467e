"""The logical axes of a plan that has only rules: those that its specs imply."""

import re
from collections.abc import Mapping, Sequence

from jaxviz.placement.specs import Entry, axes_of, entry_of

# The arrays that have each dimension, and its position in them.
_DIMENSIONS = {
    "batch": [("batch", 0)],
    "length": [("batch", 1)],
    "heads": [(".*/attn/q/kernel", 2)],
    "mlp": [(".*/mlp/up", 3), (".*/mlp/up/kernel", 2)],
    "vocab": [(".*/head/kernel", 1), (".*/tokens/embedding", 0)],
    "expert": [(".*/mlp/up", 1)],
}


def implied(specs: Mapping[str, Sequence[Entry]]) -> list[tuple[str, Entry]]:
    """`specs` has those of the batch and the weights, by path."""
    found = {name: _axes(specs, places) for name, places in _DIMENSIONS.items()}
    for name in ("heads", "mlp", "vocab"):
        # An axis that splits both the batch and a weight is FSDP: the weight is gathered for use.
        found[name] = tuple(axis for axis in found[name] if axis not in found["batch"])
    return [(name, entry_of(axes)) for name, axes in found.items()]


def _axes(specs: Mapping[str, Sequence[Entry]], places: list[tuple[str, int]]) -> tuple[str, ...]:
    for pattern, dimension in places:
        for path, spec in specs.items():
            if re.fullmatch(pattern, path):
                return axes_of(spec[dimension]) if dimension < len(spec) else ()
    return ()
