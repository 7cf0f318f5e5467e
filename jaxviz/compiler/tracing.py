"""Running a user's code for a mesh that is not there, and leaving nothing changed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from jaxviz.checks.function import outside_state
from jaxviz.compiler import posing, shard_map_mesh, stand_ins, stopping
from jaxviz.hardware import machine
from jaxviz.hardware.accelerators import Hardware

# JAX keeps a jitted function's trace by this value too, so a real call never gets a dry run's.
_TRACED_WITH = jax.make_user_context()


def stand_in_devices(number: int) -> list[Any]:
    """CPU devices to trace for. With too few, one is listed many times, and nothing can be run."""
    machine.attached()
    cpus = jax.local_devices(backend="cpu")
    return cpus[:number] if number <= len(cpus) else cpus[:1] * number


@contextmanager
def isolated(
    logical_axes: Sequence[tuple[str, Any]] = (), hardware: Hardware | None = None
) -> Iterator[None]:
    """The setting in which a step is built and traced. All of it holds for this thread alone."""
    with ExitStack() as stack:
        rules: Sequence[Any] = ()
        if spmd := sys.modules.get("flax.core.spmd"):
            # The plan's rules replace those that are set for the same names.
            names = {name for name, _ in logical_axes}
            others = [rule for rule in spmd.get_logical_axis_rules() or () if rule[0] not in names]
            rules = (*logical_axes, *others)
            stack.enter_context(spmd.logical_axis_rules(rules))
        # JAX makes a thread wait for a trace with the same key that another has begun. The count
        # keeps a dry run from waiting for one that Stop has abandoned.
        key = (repr(rules), hardware and hardware.name, stopping.times_abandoned())
        stack.enter_context(_TRACED_WITH(key))
        stack.enter_context(shard_map_mesh.following_context())
        stack.enter_context(outside_state.objects_kept())
        stack.enter_context(stand_ins.cudnn_assumed())
        stack.enter_context(posing.posing_as(hardware))
        yield
