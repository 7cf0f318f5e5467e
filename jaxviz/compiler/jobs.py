"""From a lowered step to a job for the worker, and from the worker's answer to results' specs."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from jaxviz.compiler.backends import Job, custom_calls
from jaxviz.placement.specs import padded, splitting_axes

_CONFIG = (
    "jax_use_shardy_partitioner",
    "jax_compiler_enable_remat_pass",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
    "jax_memory_fitting_effort",
    "jax_exec_time_optimization_effort",
)


def job_for(lowered: jax.stages.Lowered, compiler: str, options: Mapping[str, Any]) -> Job:
    module: Any = lowered.compiler_ir()
    main: Any = mlir.ir.SymbolTable(module.operation)["main"]
    called, offloads = set(), False
    for call in custom_calls(module):
        called.add(name := call.attributes["call_target_name"].value)
        if name == "annotate_device_placement":
            offloads |= "_host" in str(call.attributes["mhlo.frontend_attributes"])
    return Job(
        module=mlir.module_to_bytecode(module),
        compiler=compiler,
        devices=module.operation.attributes["mhlo.num_partitions"].value,
        open_inputs=_open(main, "arg_attrs", len(main.type.inputs)),
        open_outputs=_open(main, "res_attrs", len(main.type.results)),
        kernels=frozenset(called),
        offloads=offloads,
        config={name: value for name, value in jax.config.values.items() if name in _CONFIG},
        options=options,
    )


def _open(main: Any, side: str, number: int) -> list[bool]:
    """Which of the function's inputs, or results, have a sharding that is left to the compiler."""
    if side not in main.attributes:
        return [True] * number
    found = []
    for attributes in main.attributes[side]:
        keys = [key for key in ("sdy.sharding", "mhlo.sharding") if key in attributes]
        found.append(not keys or "?" in str(attributes[keys[0]]))
    return found


def placed_as(chosen: Sequence[Any], structs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """`structs` with the shardings that XLA chose for them. On one device it chooses none."""
    if not chosen:
        return list(structs)
    pairs = zip(chosen[len(chosen) - len(structs) :], structs, strict=True)  # Effects come first.
    return [struct.update(sharding=_as_named(sharding, struct)) for sharding, struct in pairs]


def _as_named(chosen: Any, argument: jax.ShapeDtypeStruct) -> NamedSharding:
    own, rank = argument.sharding, argument.ndim
    try:
        [spec] = parse_flatten_op_sharding(chosen, own.mesh)
    except Exception:  # XLA can split a result in a way that has no spec on this mesh.
        return own
    entries = (padded(tuple(x)[:rank], rank) for x in (spec, own.spec))
    new, old = (splitting_axes(x, own.mesh.shape) for x in entries)
    return own if new == old else own.update(spec=spec)
