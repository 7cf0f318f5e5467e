"""What a step's own `jit` says. JAX keeps this under a private name, which is read only here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Var
from jax.extend.core.primitives import jit_p
from jax.sharding import NamedSharding, PartitionSpec

from jaxviz.placement import trees

_JITTED = type(jax.jit(abs))


@dataclass(frozen=True)
class OwnJit:
    """`fn` is the function inside the `jit`. Arguments go by name, and shardings by path."""

    fn: Callable[..., Any]
    static: Sequence[str] = ()
    donated: Sequence[str] = ()
    in_shardings: Mapping[str, NamedSharding | PartitionSpec] = field(default_factory=dict)
    out_shardings: Any = None
    compiler_options: Mapping[str, Any] = field(default_factory=dict)

    def sharding_of(self, path: str) -> NamedSharding | PartitionSpec | None:
        """A sharding holds for every leaf below its own path."""
        while path and path not in self.in_shardings:
            path = path.rpartition("/")[0]
        return self.in_shardings.get(path)


def own_jit(fn: Any, names: Sequence[str]) -> OwnJit:
    """Take the `jit` off, so that its specs can go on a mesh other than the one that they name."""
    if not isinstance(fn, _JITTED):
        return OwnJit(fn)
    info = fn._jit_info  # type: ignore[attr-defined]  # noqa: SLF001

    def named(numbers: Sequence[int]) -> list[str]:
        return [names[n] for n in numbers if -len(names) <= n < len(names)]

    static = named(info.static_argnums)
    traced = [name for name in names if name not in static]
    given = _shardings(info.in_shardings_treedef, info.in_shardings_leaves)
    if type(given) is not tuple:
        given = (given,) * len(traced)
    if len(given) != len(traced):
        raise ValueError(
            f"The step's jit has in_shardings for {len(given)} arguments, and is given "
            f"{len(traced)} that are not static. Pass the arguments of a real call."
        )
    items, _ = trees.flatten(dict(zip(traced, given, strict=True)))
    return OwnJit(
        fn.__wrapped__,  # type: ignore[attr-defined]
        static,
        named(info.donate_argnums),
        {item.path: item.value for item in items},
        _shardings(info.out_shardings_treedef, info.out_shardings_leaves),
        dict(info.compiler_options_kvs),
    )


def _shardings(structure: Any, leaves: Sequence[Any]) -> Any:
    kinds = (NamedSharding, PartitionSpec)
    return structure.unflatten([leaf if isinstance(leaf, kinds) else None for leaf in leaves])


def donated_inside(jaxpr: Any) -> set[int]:
    """The inputs that a wrapped `jit` donates, as in `nnx.jit`, `filter_jit` or a `partial`."""
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive is not jit_p:
        return set()
    call = jaxpr.eqns[0]
    pairs = zip(call.invars, call.params["donated_invars"], strict=True)
    donated = {value for value, is_donated in pairs if is_donated and isinstance(value, Var)}
    return {number for number, value in enumerate(jaxpr.invars) if value in donated}
