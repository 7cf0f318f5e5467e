"""Running a function again on one device, with rounding that differs a little on each run.

Sharding splits a sum into partial sums, and lets the compiler fuse operations another way. So the
terms of each sum are moved, and so is the result of each operation that rounds. The moves are a few
times larger than real ones, so that a comparison that real rounding can flip is flipped here too.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxviz._jax_internals import jaxprs
from jaxviz.checks.function import calls
from jaxviz.checks.function.calls import Call, Trace
from jaxviz.checks.function.comparison import Values, epsilon
from jaxviz.checks.function.shard_counts import Scaling, scaling
from jaxviz.hardware import machine
from jaxviz.placement import trees

# One run's random numbers. Each sum reads its own part, and a longer one repeats them.
_TABLE_LENGTH = 2**16
# How many neighbouring terms share a partial sum. Chosen to span vector widths and shard lengths.
_STRETCHES = (4, 32, 256, 2048)
# The bits of a uniform 0.25, in each width. Dropout keeps everything at the usual rates.
_FIXED_BITS = 0.25


class Changes(NamedTuple):
    """What a replay does differently.

    Attributes:
        keeps_shards: Each `shard_map` really runs on its shards. Else it must take whole arrays.
        fixed_draws: Every random draw gives the same number, whatever its key and shape.
        skipped_divisions: Divisions by the number of shards, which is 1 on one device.
    """

    keeps_shards: bool = False
    fixed_draws: bool = False
    skipped_divisions: frozenset[Scaling] = frozenset()


class Replayed:
    """Runs a function's jaxpr, so the function itself never meets another mesh.

    `values` has the results without noise.
    """

    def __init__(self, call: Call, trace: Trace, changes: Changes) -> None:
        place, devices = call.device, []
        if changes.keeps_shards and (maps := jaxprs.shard_maps(trace.jaxpr)):
            devices = jax.local_devices(backend=place.platform)[: maps[0].params["mesh"].size]
            place = NamedSharding(Mesh(devices, ("all",)), PartitionSpec())

        def replay(consts: list[Any], arrays: list[Any], noise: _Noise) -> list[Any]:
            return _Replay(devices, noise, changes).run(trace.jaxpr, *arrays, consts=consts)

        self._trace, self._compiled = trace, jax.jit(replay)
        with machine.under_mesh(None):
            inputs = (trace.jaxpr.consts, list(call.arguments.arrays.values()))
            # Through the host, or each array would keep its mesh in its type.
            self._inputs = jax.device_put(jax.device_get(inputs), place)
        self.values = self.noisy(0)

    def noisy(self, run: int) -> Values:
        """The results with other rounding. Runs count from 1."""
        with machine.under_mesh(None):
            results = self._compiled(*self._inputs, _noise_of(run))
        by_path = dict(zip(self._trace.paths, results, strict=True))
        return calls.to_host(by_path | self._trace.constants)


class Called:
    """Calls a function that cannot be traced, under a mesh of one device with the same axis names.

    Bare specs keep their meaning there, while JAX refuses any use of a larger mesh. So a run
    that succeeds cannot have been the sharded run over again.
    """

    def __init__(self, call: Call) -> None:
        self.fn, self._arguments, mesh = call.fn, call.arguments, call.mesh
        names, types = (mesh.axis_names, mesh.axis_types) if mesh else (("one",), None)
        self._mesh = Mesh(np.full((1,) * len(names), call.device), names, axis_types=types)
        self.values = self.noisy(0)

    def noisy(self, run: int) -> Values:
        """Only the inputs can be reached here, so each moves by about one rounding step."""
        generator = np.random.default_rng(run) if run else None
        with machine.under_mesh(None):
            arrays = jax.tree.map(lambda x: self._moved(x, generator), self._arguments.arrays)
        with machine.under_mesh(self._mesh):
            values = calls.by_path(*self._arguments.pass_to(self.fn, arrays))
        for path, value in values.items():
            if isinstance(value, jax.Array) and len(value.devices()) > 1:
                raise ValueError(f"{path} is on several devices")
        return calls.to_host(values)

    def _moved(self, array: Any, generator: np.random.Generator | None) -> Any:
        is_on_mesh = [mesh.axis_names for mesh in calls.meshes(array)] == [self._mesh.axis_names]
        spec = trees.plain_entries(array.sharding.spec) if is_on_mesh else ()
        if generator and (step := epsilon(array.dtype)):
            factors = 1 + step * generator.choice([-1, 1], array.shape)
            array = (np.asarray(array) * factors).astype(array.dtype)
        return calls.copy(jax.device_put(array, NamedSharding(self._mesh, PartitionSpec(*spec))))


class _Replay(jaxprs.Interpreter):
    """Evaluates a jaxpr with one run's noise, and with the given changes."""

    def __init__(self, devices: Sequence[Any], noise: "_Noise", changes: Changes) -> None:
        super().__init__(devices)
        self._rounding, self._changes = _Rounding(noise), changes

    def compute(self, eqn: Any, bind: Callable[..., Any], operands: Sequence[Any]) -> Any:
        skipped = self._changes.skipped_divisions
        if skipped and scaling(eqn) in skipped:
            return operands[1] if isinstance(eqn.invars[0], jaxprs.Literal) else operands[0]
        if eqn.primitive.name == "random_bits" and self._changes.fixed_draws:
            kind = eqn.outvars[0].aval
            bits = int(_FIXED_BITS * 2 ** (8 * kind.dtype.itemsize))
            return lax.full(kind.shape, bits, kind.dtype)
        return self._rounding.apply(eqn, bind, operands)

    def before_shard_sum(self, terms: Any) -> Any:
        return self._rounding.rounded(terms, terms.dtype)


def has_half_precision(jaxpr: Any) -> bool:
    """Whether any operation gives bfloat16 or float16."""
    results = (result for eqn in jaxprs.equations(jaxpr) for result in eqn.outvars)
    return any(_is_half(getattr(result.aval, "dtype", None)) for result in results)


def _is_half(dtype: Any) -> bool:
    """Whether a type is one of the two floats of 16 bits."""
    return dtype in (jnp.bfloat16, jnp.float16)


def _rounds(dtype: Any) -> bool:
    """Types of 8 bits or fewer only store values. Compilers never skip or repeat their rounding."""
    return bool(epsilon(dtype)) and dtype.itemsize > 1


class _Noise(NamedTuple):
    """The random numbers of one run. They are arguments, so that all runs share one compilation."""

    table: Any
    multiplier: Any
    sign: Any


@cache
def _noise_of(run: int) -> _Noise:
    """Run 0 has none. Later runs come in opposite pairs, to push a near tie both ways."""
    generator = np.random.default_rng((run + 1) // 2)
    # The weights give unit variance: 0.7² for a term's own part, and 0.35² for each stretch.
    table = 0.7 * generator.standard_normal(_TABLE_LENGTH)
    # Neighbouring terms share a partial sum, and with it an error.
    for stretch in _STRETCHES:
        table += 0.35 * generator.standard_normal(_TABLE_LENGTH // stretch).repeat(stretch)
    sign = np.float32((-1) ** run if run else 0)
    multiplier = generator.integers(2**31, dtype=np.int32) | np.int32(1)
    return _Noise(sign * table.astype(np.float32), multiplier, sign)


class _Rounding:
    """Applies operations with one run's noise."""

    def __init__(self, noise: _Noise) -> None:
        self._noise = noise
        self._offsets = random.Random(0)

    def apply(self, eqn: Any, bind: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """`bind(*operands)`, moved as far as the operation in `eqn` could be by rounding."""
        name = eqn.primitive.name
        dtype = getattr(eqn.outvars[0].aval, "dtype", None) if eqn.outvars else None
        if dtype is None or not _rounds(dtype):
            return bind(*operands)
        if name in jaxprs.PRODUCTS or name in jaxprs.REDUCTIONS:
            terms = self._terms(eqn, operands, dtype)
            result = bind(*terms)
            if _is_half(dtype) and name in jaxprs.RUNNING_SUMS:
                # A total in 16 bits drifts the same way whatever the noise, so some runs use 32.
                wide = bind(*map(_unrounded, terms)).astype(dtype)
                result = jnp.where(self._noise.sign > 0, wide, result)
            return jax.tree.map(lambda x: self.rounded(x, x.dtype), result)
        if name == "convert_element_type" and _is_half(dtype):
            is_narrowed = 0 < epsilon(eqn.invars[0].aval.dtype) < epsilon(dtype)
            return self.rounded(operands[0], dtype) if is_narrowed else bind(*operands)
        if name in jaxprs.ELEMENTWISE_MATH:
            return self.rounded(bind(*map(_unrounded, operands)), dtype)
        return bind(*operands)

    def rounded(self, value: Any, dtype: Any) -> Any:
        """`value` in `dtype`, about one rounding step from where it should be."""
        if not _rounds(dtype):
            return value
        return _rounded(value, self._noise.multiplier, self._noise.sign, dtype)

    def _terms(self, eqn: Any, operands: Sequence[Any], dtype: Any) -> list[Any]:
        is_product = eqn.primitive.name in jaxprs.PRODUCTS
        moved = []
        for position, operand in enumerate(operands):
            kind = eqn.invars[position].aval
            if not _rounds(kind.dtype):
                moved.append(operand)
                continue
            dims = jaxprs.summed_dims(eqn, position)
            if _is_half(dtype):  # Products add up in float32, so only their partial sums round.
                steps = 0.5 if is_product else 1.0
            else:
                # Errors of a sum grow as the root of its length. The floor and cap are chosen.
                steps = 8 + min(math.sqrt(math.prod(kind.shape[dim] for dim in dims)), 128)
            offsets = tuple(self._offsets.randrange(_TABLE_LENGTH // 2) for _ in dims)
            factors = _factors(self._noise.table, kind.shape, dims, offsets)
            terms = _moved(_unrounded(operand), factors, steps * epsilon(dtype), kind.dtype)
            moved.append(terms.astype(dtype if is_product else kind.dtype))
        return moved


def _factors(table: Any, shape: Sequence[int], dims: Sequence[int], offsets: Sequence[int]) -> Any:
    """Random numbers of unit size, which vary along `dims`."""
    total = None
    for dim, offset in zip(dims, offsets, strict=True):
        if offset + shape[dim] <= _TABLE_LENGTH:
            line = lax.slice(table, (offset,), (offset + shape[dim],))
        else:
            line = jnp.resize(table, (shape[dim],))
        spread = lax.broadcast_in_dim(line, shape, (dim,))
        total = spread if total is None else total + spread
    return np.float32(0) if total is None else total / math.sqrt(len(dims))


def _unrounded(value: Any) -> Any:
    return value.astype(np.float32) if _is_half(jax.typeof(value).dtype) else value


@partial(jax.jit, static_argnums=3)
def _moved(value: Any, factors: Any, size: Any, dtype: Any) -> Any:
    """Small whole numbers stay. They are masks, counts and positions, which add up exactly."""
    largest = float(round(epsilon(dtype) ** (-2 / 3)))
    whole = jnp.clip(jnp.floor(value.real), -largest, largest)
    moved = value + value * (factors * size).astype(value.dtype)
    return jnp.where((value == whole) | jnp.isinf(value), value, moved)


@partial(jax.jit, static_argnums=3)
def _rounded(value: Any, multiplier: Any, sign: Any, dtype: Any) -> Any:
    # A hash of the value, since equal values round alike and a tie must stay a tie.
    bits = lax.bitcast_convert_type(value.real.astype(np.float32), np.int32)
    size = sign * (0.75 if _is_half(dtype) else 2.0) * epsilon(dtype) / 2.0**31
    factors = (bits * multiplier).astype(np.float32)
    return _moved(_unrounded(value), factors, size, dtype).astype(dtype)
