"""Flax's state outside a function's arguments: nnx objects and variables, and logical axis rules.

Flax is optional. A program that has not imported it has none of its state, so it is looked up in
`sys.modules` and never imported.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import jax

from jaxviz._jax_internals import hooks


@contextmanager
def logical_axis_rules(rules: Sequence[tuple[str, Any]]) -> Iterator[Sequence[Any]]:
    """In this thread, `rules` replace those set for the same names. This yields all that hold.

    Linen and nnx share one set of rules, which lives in `flax.core.spmd`. A step may have imported
    either, so we go to that module rather than to one of their public names.
    """
    spmd = sys.modules.get("flax.core.spmd")
    if spmd is None:
        yield ()
        return
    names = {name for name, _ in rules}
    others = [rule for rule in spmd.get_logical_axis_rules() or () if rule[0] not in names]
    with spmd.logical_axis_rules((*rules, *others)):
        yield (*rules, *others)


def objects_kept() -> AbstractContextManager[None]:
    """A trace in this thread leaves an object from outside it whole.

    To write its results back, `nnx.jit` empties each object that it was given and fills it again.
    If the object is from outside the trace, Flax raises in between, and the user's model is left
    with no attributes. So such an object is neither emptied nor filled. The error still comes.
    """
    graphlib = sys.modules.get("flax.nnx.graphlib")
    if graphlib is None:
        return nullcontext()
    return hooks.replaced(graphlib, "get_node_impl_for_type", lambda get: partial(_guarded, get))


def _guarded(get_node_impl: Callable[[type], Any], kind: type) -> Any:
    impl = get_node_impl(kind)
    if not hasattr(impl, "clear"):
        return impl

    def clear(node: Any) -> None:
        if not _is_from_outside(node):
            impl.clear(node)

    def init(node: Any, children: Iterable[tuple[Any, Any]]) -> None:
        if not _is_from_outside(node):
            impl.init(node, children)
        elif any(isinstance(child, jax.core.Tracer) for _, child in children):
            error = sys.modules["flax.errors"].TraceContextError
            raise error(f"Cannot mutate {kind.__name__} from a different trace level")

    return dataclasses.replace(impl, clear=clear, init=init)


def _is_from_outside(node: Any) -> bool:
    """An nnx object remembers the trace that made it, which is how Flax itself tells."""
    state = getattr(node, "__dict__", {}).get("_pytree__state")
    return state is not None and not state.trace_state.is_valid()


def variables_kept() -> AbstractContextManager[None]:
    """What this thread writes to an existing variable is its own, and ends with the block.

    A check calls a function several times, and each call must start from the same state. Putting
    values back afterwards would undo what another thread has written meanwhile. Flax has no
    hook for every write, but all of them end in one private slot, so we stand in for that.
    """
    nnx = sys.modules.get("flax.nnx")
    return hooks.replaced(nnx.Variable, "_raw_value", _CopyOnWrite) if nnx else nullcontext()


class _CopyOnWrite:
    """Stands for the slot in which an `nnx.Variable` holds its value."""

    def __init__(self, slot: Any) -> None:
        self._slot = slot
        # Both are by id, and hold the variable so that its id is not used again.
        self._made: dict[int, Any] = {}
        self._written: dict[int, tuple[Any, Any]] = {}

    def __get__(self, variable: Any, owner: type | None = None) -> Any:
        if id(variable) in self._written:
            return self._written[id(variable)][1]
        return self._slot.__get__(variable, owner)

    def __set__(self, variable: Any, value: Any) -> None:
        try:
            self._slot.__get__(variable)
        except AttributeError:  # This is its first value.
            self._made[id(variable)] = variable
        if id(variable) in self._made:
            self._slot.__set__(variable, value)
        else:
            self._written[id(variable)] = (variable, value)
