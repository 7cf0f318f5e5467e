"""`large-gather`: an array that every device is given whole, where that is not the strategy."""

from collections.abc import Iterator, Sequence

from jaxviz.checks.report import Finding, Severity
from jaxviz.compiler.evidence import Evidence, Gather
from jaxviz.compiler.findings.wording import SCAN_FIX, at, axes_text
from jaxviz.compiler.result import DryRun
from jaxviz.placement.info import LeafInfo
from jaxviz.placement.roles import INPUT
from jaxviz.placement.specs import axes_of, format_spec, ways
from jaxviz.text import size

_LARGE = 64 * 2**20  # A smaller gather is a warning only if it outweighs all the arguments.
_LARGE_OPERAND = 256 * 2**20
_SMALLEST_RESULT = 32 * 2**20
_HARMLESS_SHARE_OF_CAPACITY = 0.01
_MOST_FINDINGS = 5


def large_gathers(run: DryRun, evidence: Evidence) -> Iterator[Finding]:
    """The largest at each line."""
    arguments = _Arguments(run)
    lines = set()
    for gather in sorted(evidence.gathers, key=lambda gather: -gather.collective.bytes):
        collective = gather.collective
        if collective.source in lines or not (verdict := _verdict(run, gather, arguments)):
            continue
        severity, cause, fix = verdict
        message = (
            f"An all-gather over {axes_text(collective.axes)} {at(collective)} makes "
            f"{collective.arrays[0]}, {size(collective.bytes)}, on every device. {cause}"
        )
        paths = (gather.origin,) if gather.origin in run.placement else ()
        yield Finding("large-gather", severity, paths, message, fix)
        lines.add(collective.source)
        if len(lines) == _MOST_FINDINGS:
            return


class _Arguments:
    def __init__(self, run: DryRun) -> None:
        placement = run.placement
        roles = list(zip(placement, placement.roles, strict=True))
        inputs = {leaf.info for leaf, role in roles if role == INPUT and leaf.shape}
        self.held = sum(placement.bytes_per_mesh.values())
        self.weights = {leaf.path for leaf, role in roles if role != INPUT}
        self.batch_axes = {axis for info in inputs for axis in axes_of(info.entries[0])}
        self._state = {leaf.info for leaf, role in roles if role != INPUT}

    def is_weight(self, gather: Gather) -> bool:
        """A weight that was merged with another, or dequantised, is known only by its shape."""
        if gather.origin:
            return gather.origin in self.weights
        shape = _lengths(gather.collective.shape)
        for info in self._state:
            grown = _gathered(info, gather.collective.axes)
            if grown != list(info.shard_shape) and shape in (_lengths(grown), _lengths(grown[1:])):
                return True
        return False

    def restores_state(self, gather: Gather) -> bool:
        """ZeRO updates a part of a replicated weight on each device, and gathers the parts."""
        axes, shape = set(gather.collective.axes), _lengths(gather.collective.shape)
        return any(
            axes <= set(info.replica_axes) and _lengths(info.shard_shape) == shape
            for info in self._state
        )


def _verdict(
    run: DryRun, gather: Gather, arguments: _Arguments
) -> tuple[Severity, str, str] | None:
    """How bad it is, its cause and its fix. None for a gather that is part of a strategy."""
    collective, spec = gather.collective, format_spec(gather.spec)
    severity: Severity = "warning" if collective.bytes >= min(_LARGE, arguments.held) else "note"
    if gather.is_scanned and gather.spec[0] is not None:
        return severity, "A scan runs over its sharded dimension, one slice at a time.", SCAN_FIX
    if gather.partner:
        return None if arguments.is_weight(gather) else _as_operand(gather, arguments)
    if name := gather.unpartitioned:
        fix = (
            f"if {name} treats each shard on its own, run it as jax.shard_map(f, in_specs={spec}, "
            f"out_specs={spec}); a constraint does not help. If it works across shards, first "
            "shard another dimension."
        )
        return severity, f"XLA gives {name} the whole array.", fix
    if arguments.restores_state(gather):
        return None
    is_of_batch = not arguments.batch_axes.isdisjoint(collective.axes)
    is_needless = gather.is_used or (gather.is_resharded and is_of_batch)
    if is_needless and collective.bytes >= _LARGE and not arguments.is_weight(gather):
        fix = (
            "keep it sharded there and on the lines that use it, with jax.lax."
            f"with_sharding_constraint(x, {spec}). To change a spec, move one axis at a time."
        )
        return severity, "What uses it is sharded another way, or not at all.", fix
    if gather.is_returned and collective.bytes >= max(
        _SMALLEST_RESULT, min(_LARGE, arguments.held)
    ):
        capacity = run.hardware.memory_bytes if run.hardware else 0
        is_harmless = collective.bytes < capacity * _HARMLESS_SHARE_OF_CAPACITY
        fix = f"return it sharded, with {spec} in out_specs or in the jit's out_shardings."
        return "note" if is_harmless else "warning", "The step returns it that way.", fix
    return None


def _as_operand(gather: Gather, arguments: _Arguments) -> tuple[Severity, str, str] | None:
    """Sequence and expert parallelism gather activations too, but not to spare a smaller weight."""
    collective = gather.collective
    if collective.bytes < _LARGE_OPERAND or arguments.batch_axes.isdisjoint(collective.axes):
        return None
    if collective.arrays[0].size <= gather.partner:
        return None
    fix = (
        f"keep activations sharded like the batch: add jax.lax.with_sharding_constraint(x, "
        f"{format_spec(gather.spec)}) to the result of {collective.source or 'that line'}."
    )
    return "warning", "It undoes the sharding of the batch, where the weight is smaller.", fix


def _gathered(info: LeafInfo, axes: tuple[str, ...]) -> list[int]:
    sizes = info.holder.sizes if info.holder else {}
    pairs = zip(info.shard_shape, info.entries, strict=True)
    return [n * ways(tuple(set(axes_of(entry)) & set(axes)), sizes) for n, entry in pairs]


def _lengths(shape: Sequence[int]) -> list[int]:
    return sorted(length for length in shape if length > 1)
