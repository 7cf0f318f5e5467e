"""What a step is known to train, which its compiled program cannot tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxviz.placement.specs import Entry, axes_of
from jaxviz.text import count

LOGICAL_NAMES = ("batch", "length", "heads", "mlp", "vocab", "expert")
OPTIONS = ("remat", "accumulation")  # Those that a search chooses.
_SAVED = {
    "none": "saves every activation",
    "minimal": "saves the results of matmuls",
    "qkv": "saves q, k and v",
    "full": "saves only each layer's input",
}


@dataclass(frozen=True)
class Training:
    """The model and the options of a step from `jv.training_step`, under the same names."""

    model: str
    parameters: int
    tokens: int
    model_flops: int
    options: dict[str, Any] = field(hash=False)
    left_out: tuple[str, ...] = ()
    activations: str = ""

    def under(self, logical_axes: Sequence[tuple[str, Entry]]) -> "Training":
        """A copy that tells which mesh axes split the activations."""
        first = dict(reversed(logical_axes))
        splits = [
            f"{n} over {' × '.join(axes_of(first[n]))}" for n in LOGICAL_NAMES if first.get(n)
        ]
        return replace(self, activations=", ".join(splits) or "whole on every device")

    def facts(self) -> list[tuple[str, str]]:
        """Rows for the step's card, and for its dry run's."""
        options = self.options
        batch = f"{count(options['batch'], 'sequence')} of {options['length']:,} tokens"
        if options["accumulation"] > 1:
            batch += f", accumulated over {options['accumulation']:,} microbatches"
        else:
            batch += ", no accumulation"
        dtypes = "{param_dtype} weights, {moment_dtype} AdamW moments, {compute_dtype} compute"
        rows = [
            ("Model", f"{self.model}, {count(self.parameters, 'parameter')}"),
            ("Batch", batch),
            ("Remat", f"{options['remat']}: {_SAVED[options['remat']]}"),
            ("Dtypes", dtypes.format_map(options)),
        ]
        if factor := options.get("capacity_factor"):
            rows.append(("Experts", f"capacity factor {factor:g}: tokens past it skip the expert"))
        if self.activations:
            rows.append(("Activations", self.activations))
        if self.left_out:
            rows.append(("Left out", ", ".join(self.left_out)))
        return rows
