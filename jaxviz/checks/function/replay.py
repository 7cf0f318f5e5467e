"""Running a jaxpr on one device, whichever meshes it names."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import Mesh, Sharding

from jaxviz.checks.function.rounding import Noise, Rounding, is_half

# These only say where a value lives, or how its type treats mesh axes.
_PLACEMENTS = {
    *("sharding_constraint", "layout_constraint", "device_put", "reshard", "relayout"),
    *("pvary", "preduced", "vary_unreduced_cast", "reduced_vary_cast"),
}
# These mean what their inner jaxpr means. Derivatives have been taken by now.
_CALLS = {
    *("jit", "call", "closed_call", "eval_jaxpr", "remat2", "checkpoint", "compute_on"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"),
}
SHARD_SUMS = {"psum", "psum_invariant", "reduce_scatter"}
_CALLBACKS = {"debug_print", "debug_callback", "io_callback", "inspect_sharding"}
# The bits of a uniform 0.25, in each width. Dropout keeps everything at the usual rates.
_FIXED_BITS = 0.25


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    """The jaxprs among an equation's parameters."""
    for value in eqn.params.values():
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, Jaxpr | ClosedJaxpr):
                yield part


def has_half_precision(jaxpr: Any) -> bool:
    """Whether any operation gives bfloat16 or float16."""
    results = (result for eqn in equations(jaxpr) for result in eqn.outvars)
    return any(is_half(getattr(result.aval, "dtype", None)) for result in results)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def shard_maps(jaxpr: Any) -> list[Any]:
    """The `shard_map` equations, at any depth."""
    return [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "shard_map"]


class Scaling(NamedTuple):
    """A multiplication or division by a constant. Its derivative has the same source."""

    source: str
    divisor: float


def source_of(eqn: Any) -> str:
    """The file and line of the user's code that made an equation."""
    return source_info_util.summarize(eqn.source_info).rpartition(" (")[0]


def scaling(eqn: Any) -> Scaling | None:
    """How an equation scales a variable, if it does so by a real constant."""
    name, constants = eqn.primitive.name, [x for x in eqn.invars if isinstance(x, Literal)]
    if name not in ("mul", "div") or len(constants) != 1 or np.ndim(constants[0].val):
        return None
    value = complex(constants[0].val).real
    if name == "mul" and value:
        return Scaling(source_of(eqn), float(f"{1 / value:.6g}"))
    return Scaling(source_of(eqn), value) if constants[0] is eqn.invars[1] else None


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


def _without_mesh(const: Any) -> Any:
    """A constant's type names the mesh that it was traced under."""
    return jax.device_get(const) if isinstance(const, jax.Array) else np.asarray(const)


def _first_copy(value: Any, shape: tuple[int, ...]) -> Any:
    return value if np.shape(value) == shape else lax.slice(value, [0] * len(shape), shape)


def _all_copies(value: Any, shape: tuple[int, ...]) -> Any:
    if np.shape(value) == shape:
        return value
    return jnp.tile(value, tuple(np.floor_divide(shape, value.shape)))


class Replay:
    """Evaluates jaxprs with noise while JAX traces it, leaving every sharding out."""

    def __init__(self, devices: Sequence[Any], noise: Noise, changes: Changes) -> None:
        self._devices, self._rounding, self._changes = devices, Rounding(noise), changes
        self._sizes: dict[str, int] = {}

    def run(self, jaxpr: Any, *args: Any, consts: Sequence[Any] | None = None) -> list[Any]:
        """The results of `jaxpr` on `args`. `consts` replaces the constants that it holds."""
        if consts is None:
            consts = [_without_mesh(const) for const in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: Any) -> Any:
            return _without_mesh(atom.val) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, [read(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in _PLACEMENTS:
            return operands
        if name in _CALLBACKS and not eqn.outvars:
            return []  # The run as placed has printed or logged already.
        if name in _CALLS:
            return self.run(next(inner_jaxprs(eqn)), *operands)
        if name == "scan":
            return self._scan(params, operands)
        if name == "while":
            return self._while(params, operands)
        if name == "cond":
            return self._cond(params, operands)
        if name == "custom_linear_solve":
            return self._solve(params, operands)
        if name == "shard_map":
            return self._shard_map(params, operands)
        if name in SHARD_SUMS:
            return self._sum_over_shards(eqn, operands)
        if self._changes.skipped_divisions and scaling(eqn) in self._changes.skipped_divisions:
            return [operands[1] if isinstance(eqn.invars[0], Literal) else operands[0]]
        if name == "random_bits" and self._changes.fixed_draws:
            kind = eqn.outvars[0].aval
            return [lax.full(kind.shape, int(_FIXED_BITS * 2 ** params["bit_width"]), kind.dtype)]
        plain = {key: None if isinstance(x, Sharding) else x for key, x in params.items()}
        result = self._rounding.apply(eqn, partial(eqn.primitive.bind, **plain), operands)
        return result if eqn.primitive.multiple_results else [result]

    def _shard_map(self, params: Any, operands: list[Any]) -> Sequence[Any]:
        mesh = params["mesh"]
        if not self._changes.keeps_shards:
            self._sizes |= mesh.shape
            # A derivative's residuals are stacked, with a like copy for each shard.
            shapes = [variable.aval.shape for variable in params["jaxpr"].invars]
            return self.run(params["jaxpr"], *map(_first_copy, operands, shapes))
        return jax.shard_map(
            lambda *shards: tuple(self.run(params["jaxpr"], *shards)),
            mesh=Mesh(np.reshape(self._devices, mesh.axis_sizes), mesh.axis_names),
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            check_vma=False,
        )(*operands)

    def _sum_over_shards(self, eqn: Any, operands: list[Any]) -> list[Any]:
        [terms] = operands
        if eqn.primitive.name == "reduce_scatter":
            return [eqn.primitive.bind(self._rounding.rounded(terms, terms.dtype), **eqn.params)]
        axes = tuple(axis for axis in eqn.params["axes"] if isinstance(axis, str))
        dims = [axis for axis in eqn.params["axes"] if axis not in axes]  # These come from a vmap.
        if dims:
            add_up = jax.make_jaxpr(lambda x: lax.reduce_sum(x, dims))(terms)
            [terms] = self.run(add_up, terms)
        if not self._changes.keeps_shards:  # A shard_map's derivative adds up like copies.
            return [terms * math.prod(self._sizes[axis] for axis in axes)]
        terms = self._rounding.rounded(terms, terms.dtype)
        return [lax.psum(terms, axes, axis_index_groups=eqn.params.get("axis_index_groups"))]

    def _scan(self, params: Any, operands: list[Any]) -> list[Any]:
        if "ft_in" in params:  # Newer JAX describes the three groups of operands as a tree.
            shared, carried, _ = map(len, params["ft_in"].unpack())
        else:
            shared, carried = params["num_consts"], params["num_carry"]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(params["jaxpr"], *operands[:shared], *carry, *slices)
            return results[:carried], results[carried:]

        first, stacked = operands[shared : shared + carried], operands[shared + carried :]
        last, results = lax.scan(step, first, stacked, params["length"], params["reverse"])
        return [*last, *results]

    def _while(self, params: Any, operands: list[Any]) -> list[Any]:
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self.run(params["cond_jaxpr"], *operands[:middle], *carry)[0],
            lambda carry: self.run(params["body_jaxpr"], *operands[middle:end], *carry),
            operands[end:],
        )

    def _cond(self, params: Any, operands: list[Any]) -> list[Any]:
        index, *rest = operands

        def run(branch: Any) -> list[Any]:
            shapes = [kind.shape for kind in branch.out_avals]
            return list(map(_all_copies, self.run(branch, *rest), shapes))

        branches = [partial(run, branch) for branch in params["branches"]]
        if platforms := params.get("branches_platforms"):  # Other platforms' would not compile.
            by_platform = zip(platforms, branches, strict=True)
            named = {name: branch for names, branch in by_platform for name in names or ["default"]}
            return lax.platform_dependent(**named)
        return lax.switch(index, branches)

    def _solve(self, params: Any, operands: list[Any]) -> list[Any]:
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        consts = operands[start : start + lengths.solve]
        return self.run(params["jaxprs"].solve, *consts, *operands[sum(lengths) :])
