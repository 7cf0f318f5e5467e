"""What a `shard_map` means on one device: its body gets whole arrays, and each axis has size 1.

A jaxpr cannot tell this, since a mean over a shard and a `pmean` both hold their counts as plain
numbers. So the function is traced again. JAX has no public way to reach a `shard_map` inside a
function, so this module, and no other, uses its private primitive.
"""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import linear_util
from jax.extend.core import Literal, primitives
from jax.sharding import NamedSharding, PartitionSpec

from jaxviz._jax_internals import hooks
from jaxviz.checks.function import calls, replay
from jaxviz.checks.function.calls import Function
from jaxviz.checks.function.replay import SHARD_SUMS, Scaling, equations, scaling, shard_maps

# Part of every jit's cache key, so the user's own calls never meet a trace made here.
_UNSPLIT = jax.make_user_context(False)
_DRAWS = {"random_bits", "random_gamma", "rng_bit_generator"}
_REARRANGEMENTS = {"convert_element_type", "pvary", "broadcast_in_dim", "reshape", "transpose"}


def _manual_axes(params: Mapping[str, Any]) -> dict[str, int]:
    """The size of each mesh axis that a `shard_map` maps over."""
    names = params.get("newly_manual_axes", params.get("manual_axes"))  # Renamed in JAX 0.10.
    return {name: size for name, size in params["mesh"].shape.items() if name in names}


def draws_per_shard(trace: calls.Trace) -> bool:
    """Whether a `shard_map` draws random numbers, which then depend on the number of shards."""
    for shard_map in shard_maps(trace.jaxpr):
        if any(eqn.primitive.name in _DRAWS for eqn in equations(shard_map.params["jaxpr"])):
            return True
    return False


def trace(call: calls.Call) -> calls.Trace:
    """Trace a function as if each of its `shard_map`s had a single shard."""
    from jax._src.shard_map import shard_map_p

    with (
        _replaced(shard_map_p, _shard_map),
        _replaced(primitives.all_to_all_p, _all_to_all),
        _replaced(primitives.axis_index_p, _axis_index),
        _UNSPLIT(True),
    ):
        return calls.trace(call)


def _replaced(primitive: Any, replacement: Function) -> contextlib.AbstractContextManager[None]:
    """Have `replacement(original, args, params)` bind a primitive, in this thread alone."""

    def replacing(original: Function) -> Function:
        return lambda *args, **params: replacement(original, args, params)

    return hooks.replaced(primitive, "bind", replacing)


def _all_to_all(original: Function, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """JAX's vmap gives this the wrong shape when the operand is not mapped."""
    return args[0] if lax.axis_size(params["axis_name"]) == 1 else original(*args, **params)


def _axis_index(original: Function, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """A plain zero, so that what follows from it needs no vmap rule."""
    if lax.axis_size(params["axis_name"]) > 1:
        return original(**params)
    return lax.iota(np.int32, 1).reshape(())  # Not a literal, which JAX might fold away.


def _shard_map(original: Function, args: Sequence[Any], params: dict[str, Any]) -> Any:
    is_new_jax = "subfuns" in params
    if is_new_jax:
        is_users_call = getattr(params["subfuns"][0], "__name__", "") == "f_wrapped"
    else:
        # Between here and the caller of `bind` lie the lambda of `_replaced`, and the hook.
        is_users_call = sys._getframe(3).f_code.co_name == "wrapped"  # noqa: SLF001
    if not is_users_call:
        return original(*args, **params)  # JAX is binding a finished jaxpr, or its transpose.
    params |= {"in_specs": _whole(params["in_specs"]), "check_vma": False}
    return (_bind if is_new_jax else _bind_before_0_10)(original, args, params)


def _bind(original: Function, args: Sequence[Any], params: dict[str, Any]) -> Any:
    [body] = params["subfuns"]
    out_specs: list[Any] = []

    def whole_body(*operands: Any) -> Any:
        trees = []

        def flat(*operands: Any) -> list[Any]:
            tree, specs = body(*operands).unpack_aux()
            trees.append(tree)
            out_specs[:] = specs
            return list(tree)

        results = _single_shard(flat, params, *operands)
        return trees[0].update(results).with_aux(_whole(out_specs))

    operands = _typed(args, params["in_specs"], params["mesh"])
    results = original(*operands, **params | {"subfuns": (whole_body,)})
    return results.update(_typed(list(results), out_specs, params["mesh"]))


def _bind_before_0_10(original: Function, args: Sequence[Any], params: dict[str, Any]) -> Any:
    (body, *operands), out_specs = args, params["out_specs_thunk"]
    whole_body = partial(_single_shard, body.call_wrapped, params)
    results = original(
        linear_util.wrap_init(whole_body, debug_info=body.debug_info),
        *_typed(operands, params["in_specs"], params["mesh"]),
        **params | {"out_specs_thunk": lambda: _whole(out_specs())},
    )
    return _typed(results, out_specs(), params["mesh"])


def _whole(specs: Sequence[Any]) -> tuple[PartitionSpec, ...]:
    return (PartitionSpec(),) * len(specs)


def _single_shard(body: Function, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    """A vmap of length 1 takes each axis's name, and with it the collectives and `axis_size`."""
    call = partial(body, *operands)
    axes = _manual_axes(params)
    for axis in axes:
        call = jax.vmap(call, axis_name=axis, axis_size=1)
    return [result.reshape(result.shape[len(axes) :]) for result in call()]


def _typed(values: Sequence[Any], specs: Sequence[Any], mesh: Any) -> list[Any]:
    """Explicit axes are part of a value's type, so they must be as the specs say."""
    if not mesh.explicit_axes:
        return list(values)
    shardings = []
    for spec in specs:
        groups = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
        entries = [tuple(a for a in group if a in mesh.explicit_axes) for group in groups]
        shardings.append(NamedSharding(mesh.abstract_mesh, PartitionSpec(*entries)))
    return jax.reshard(list(values), shardings)


def fixed_divisions(written: calls.Trace, whole: calls.Trace) -> frozenset[Scaling]:
    """Where a function finishes a mean over shards by dividing by their number, as a constant."""
    sizes = [_manual_axes(eqn.params).values() for eqn in shard_maps(written.jaxpr)]
    counts = {count for group in sizes for count in (*group, math.prod(group))} - {1}
    divisions = set()
    for found, before, after in _fixed_scalings(written, whole):
        # Right after a local sum it is a local mean, and after nothing it is JAX's own.
        is_mean = before in {*SHARD_SUMS, "shard_map", "div"} or after & SHARD_SUMS
        if is_mean and found.divisor in counts and before not in ("reduce_sum", None):
            divisions.add(found)
    return frozenset(divisions)


def fixed_shards(written: calls.Trace, whole: calls.Trace) -> str | None:
    """How a function assumes the size of a shard, if it does so and traces all the same."""
    if sources := _slices(whole) - _slices(written):  # As a stage unwraps its weights with w[0].
        return f"{min(sources)} takes all of a shard, but a part of the whole array"
    lengths = set()
    for eqn in shard_maps(written.jaxpr):
        for array, shard in zip(eqn.invars, eqn.params["jaxpr"].invars, strict=True):
            sides = zip(array.aval.shape, shard.aval.shape, strict=True)
            lengths |= {part for length, part in sides if part != length}
    for found, before, after in _fixed_scalings(written, whole):
        if before == "axis_index":
            return f"{found.source} multiplies axis_index by a fixed number"
        if before == "reduce_sum" and after & SHARD_SUMS and found.divisor in lengths:
            return f"{found.source} divides by the length of a shard, as a fixed number"
    return None


def _fixed_scalings(
    written: calls.Trace, whole: calls.Trace
) -> list[tuple[Scaling, str | None, set[str]]]:
    """Each scaling that both traces have, with the operation that feeds it and those it feeds."""
    kept = {scaling(eqn) for eqn in equations(whole.jaxpr)}
    makers: dict[Any, str | None] = {}
    users: dict[Any, set[str]] = defaultdict(set)
    constants: dict[Any, Literal] = {}
    scaled = []
    for eqn in equations(written.jaxpr):
        name = eqn.primitive.name
        atoms = [x if isinstance(x, Literal) else constants.get(x, x) for x in eqn.invars]
        variables = [atom for atom in atoms if not isinstance(atom, Literal)]
        if name in ("pvary", "convert_element_type") and not variables:
            constants[eqn.outvars[0]] = atoms[0]
        for variable in variables:
            users[variable].add(name)
        before = makers.get(variables[0]) if variables else None
        makers |= dict.fromkeys(eqn.outvars, before if name in _REARRANGEMENTS else name)
        if (found := scaling(eqn.replace(invars=atoms))) and found in kept:
            scaled.append((found, before, users[eqn.outvars[0]]))
    return scaled


def _slices(trace: calls.Trace) -> set[str]:
    """The lines that take a part of an array."""
    sources = set()
    for eqn in equations(trace.jaxpr):
        is_slice = eqn.primitive.name in ("slice", "dynamic_slice")
        if is_slice and eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape:
            sources.add(replay.source_of(eqn))
    return sources
