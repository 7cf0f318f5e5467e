"""Describing the `jit` call that a dry run compiles, so that exported code can make the same."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any

import jax
from jax.sharding import NamedSharding
from msgspec.structs import replace

from jaxviz._jax_internals.jit import donated_inside
from jaxviz.hardware import machine
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement import trees
from jaxviz.placement.records import Placement
from jaxviz.planning.contract import Argument, Form, JitCall, Result
from jaxviz.steps import stand_ins
from jaxviz.steps.arguments import Arrangement, FlatCall, OwnJit, jax_mesh, out_shardings


def describe_call(
    values: Mapping[str, Any],
    arrays: Placement,
    call: FlatCall,
    own: OwnJit,
    out_specs: Any,
    where: Arrangement,
) -> JitCall:
    """`values` are all the step's arguments by name, and `call` has been through `trace`."""
    arguments = arguments_of(list(values), arrays, call, where)
    outputs = max([call.result.num_leaves, *(n + 1 for n in call.successors.values())])
    pinned = out_shardings(own, out_specs, call, where, None, outputs)
    has_settings = any(x.has_settings and not x.static for x in arguments)
    form, results = _results_of(values, call, where.shardings(None), pinned, has_settings)
    # A ref is updated in place too, and `jax.jit` does that itself.
    unreturned = [n for n in call.in_place if call.successors[n] >= call.result.num_leaves]
    return JitCall(arguments, results, form, in_place=not call.refs.issuperset(unreturned))


def trace(call: FlatCall, where: Arrangement, hardware: Hardware | None) -> set[int]:
    """Fill in `call`, and return the arrays that a `jit` inside it donates."""

    def traced(shardings: Sequence[Any]) -> set[int]:
        return donated_inside(jax.jit(call).trace(*call.structs(shardings)).jaxpr.jaxpr)

    mesh: Any = jax_mesh(where.mesh, None)
    with stand_ins.isolated(where.logical_axes, hardware), machine.under_mesh(None):
        with suppress(Exception), jax.sharding.use_abstract_mesh(mesh):
            return traced(where.shardings(None))
        # A step that names meshes of its own may need none set. A faulty step fails again.
        return traced([None] * len(call.paths))


def arguments_of(
    names: Sequence[str], arrays: Placement, call: FlatCall, where: Arrangement
) -> tuple[Argument, ...]:
    """`names` are all the step's arguments, and `arrays` the leaves of those that are traced."""
    found = []
    for name in names:
        leaves = [leaf for leaf in arrays if f"{leaf.path}/".startswith(f"{name}/")]
        numbers = _numbers_of(name, call)
        own = [leaf for leaf in leaves if leaf.info.placeable]
        # The dtypes that take most come first, and a step's counter is not worth naming.
        by_size = sorted(own, key=lambda leaf: -leaf.nbytes)
        dtypes = dict.fromkeys(x.dtype for x in by_size if math.prod(x.shape) > 1)
        argument = Argument(
            name,
            types=own[0].info.type_text if len(own) == 1 else " and ".join(dtypes) or "scalars",
            static=not numbers,
            donated=bool(numbers) and (call.donated - call.refs).issuperset(numbers),
            has_settings=len(own) < len(leaves),
            on_host=tuple(call.paths[n] for n in numbers if where.places[n].memory_kind),
        )
        found.append(argument)
    return tuple(found)


def _results_of(
    values: Mapping[str, Any],
    call: FlatCall,
    in_shardings: Sequence[NamedSharding],
    pinned: Sequence[NamedSharding | None],
    has_settings: bool,
) -> tuple[Form, tuple[Result, ...]]:
    """The result's shardings in the shortest form that says them all."""
    returned = call.result.num_leaves
    each = [_by_spec(sharding) for sharding in pinned[:returned]]
    for name in values:
        outputs = {n: call.successors.get(n, returned) for n in _numbers_of(name, call)}
        if all(x < returned and pinned[x] == in_shardings[n] for n, x in outputs.items()):
            for output in outputs.values():
                each[output] = Result(name)
    # With settings among its arguments, the exported call returns arrays alone.
    dropped = call.numbers if has_settings else set()

    def runs(start: int, structure: Any) -> tuple[Result, ...]:
        outputs = [n for n in range(start, start + structure.num_leaves) if n not in dropped]
        alike = groupby(each[output] for output in outputs)
        return tuple(replace(result, leaves=len(list(run))) for result, run in alike)

    def as_one(start: int, structure: Any) -> Result | None:
        """An argument's shardings fit only a part that has that argument's own structure."""
        [result, *others] = runs(start, structure) or [Result()]
        if others or (result.argument and _structure_of(values[result.argument]) != structure):
            return None
        return result

    if whole := as_one(0, call.result):
        return "whole", (whole,)
    if call.result.node_data() == (tuple, None):
        children = call.result.children()
        starts = accumulate((child.num_leaves for child in children), initial=0)
        items = tuple(filter(None, map(as_one, starts, children)))
        if len(items) == len(children):
            return "tuple", items
    return "leaves", runs(0, call.result)


def _structure_of(argument: Any) -> Any:
    """The structure that the argument would have as a part of `FlatCall.result`."""

    def kept(leaf: Any) -> Any:
        return leaf if hasattr(leaf, "shape") or isinstance(leaf, int | float | complex) else None

    return jax.tree.structure(jax.tree.map(kept, argument))


def _by_spec(sharding: NamedSharding | None) -> Result:
    if sharding is None:
        return Result()
    on_host = sharding.memory_kind not in (None, "device")
    return Result(spec=trees.plain_entries(sharding.spec), on_host=on_host)


def _numbers_of(name: str, call: FlatCall) -> list[int]:
    return [n for n, path in enumerate(call.paths) if f"{path}/".startswith(f"{name}/")]
