"""What several findings share: words for a place and for mesh axes, and specs to advise."""

from collections.abc import Iterable, Sequence

from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import Entries, axes_of, entry_of, format_spec, trimmed, used_axes, ways
from jaxviz.steps.hlo.program import is_built_in
from jaxviz.steps.records import Collective, RunRecord, Value, Where
from jaxviz.steps.workload import part_of
from jaxviz.text import listed

# One change cures the gather and the repeated work of such a scan.
SCAN_FIX = (
    "scan over a dimension that is not sharded. Split a batch into n microbatches with "
    "x.reshape(-1, n, *x.shape[1:]).swapaxes(0, 1), so that every device has a part of each. "
    "Shard stacked layers along another dimension than the first."
)


def at_line(record: Where | Collective) -> str:
    """A line in a shared helper says little, so its scope or caller follows.

    A line of a built-in model says nothing to the user, so there its part stands alone.
    """
    if is_built_in(record.source):
        return f"in the model's {part_of(record.scope)}" if record.scope else "in the model"
    if not record.source:
        return "at an unknown line"
    if record.scope:
        return f"at {record.source} (in {record.scope})"
    if len(record.stack) > 1 and not is_built_in(record.stack[-2]):
        return f"at {record.source} (from {record.stack[-2]})"
    return f"at {record.source}"


def axes_text(axes: Iterable[str]) -> str:
    return listed([repr(axis) for axis in axes], most=6)


def constraint(run: RunRecord, spec: str) -> str:
    """The call that gives `x` a spec. On Explicit axes, JAX's constraint is only an assertion."""
    function = "sharding.reshard" if _is_explicit(run, spec) else "lax.with_sharding_constraint"
    return f"jax.{function}(x, {spec})"


def result_constraint(run: RunRecord, spec: str) -> str:
    """What makes an operation work in shards. A reshard after it would only slice the whole."""
    if _is_explicit(run, spec):
        return f"out_sharding={spec} (if the operation takes none, reshard its operands)"
    return constraint(run, spec)


def _is_explicit(run: RunRecord, spec: str) -> bool:
    axes = zip(run.mesh.axis_names, run.mesh.axis_types, strict=True)
    return any(kind == "Explicit" and repr(name) in spec for name, kind in axes)


def spec_with(value: Value, axes: tuple[str, ...]) -> Entries | None:
    """The value's spec, with `axes` on the first dimension that they divide."""
    sizes = value.info.mesh.sizes if value.info.mesh else {}
    used = used_axes(value.spec)
    free = tuple(axis for axis in axes if axis in sizes and axis not in used)
    if not free or any(":" in axis for axis in used):  # No spec can name a part of an axis.
        return None
    for dimension, length in enumerate(value.shard_shape):
        if length % ways(free, sizes) == 0:
            entries = list(value.spec)
            entries[dimension] = entry_of((*axes_of(entries[dimension]), *free))
            return trimmed(entries)
    return None


def shard_the_batch(run: RunRecord, axes: tuple[str, ...]) -> str:
    roles = zip(run.placement, run.placement.roles, strict=True)
    inputs = [leaf for leaf, role in roles if role == INPUT and leaf.shape]
    for leaf in sorted(inputs, key=lambda leaf: -leaf.nbytes):
        first, *rest = leaf.info.entries
        entry = entry_of((*axes_of(first), *axes))
        if leaf.shape[0] % ways(entry, run.mesh.sizes) == 0:
            spec = format_spec(trimmed((entry, *rest)))
            return f"give {leaf.path} the spec {spec}, or shard the weights over {axes_text(axes)}."
    return f"shard the batch or the weights over {axes_text(axes)}, or use fewer devices."


def sorted_lengths(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape, up to the transposes and unit dimensions that XLA brings in."""
    return tuple(sorted(length for length in shape if length > 1))
