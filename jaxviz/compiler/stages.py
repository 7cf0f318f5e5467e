"""A dry run from JAX's own `Lowered` or `Compiled`. Their private parts are read only here."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from jaxviz.compiler import arrangement, call, compiling, jobs, reading, worker
from jaxviz.compiler.backends import CPU, CUDA
from jaxviz.compiler.context import Context
from jaxviz.compiler.dump import Dump, Totals
from jaxviz.compiler.result import DryRun
from jaxviz.hardware.accelerators import Hardware
from jaxviz.placement import trees
from jaxviz.placement.reader import read_items, read_mesh
from jaxviz.planning.parts import as_mesh

_ONE_DEVICE = as_mesh({"data": 1})


def read_lowered(lowered: Lowered, hardware: Hardware | None, chosen: str | None) -> DryRun:
    """Compile it in the worker, as it was lowered."""
    inner: Any = lowered._lowering  # noqa: SLF001
    known = inner.compile_args
    kept = sorted(known["kept_var_idx"])
    mesh = _mesh([*known["in_shardings"], *known["out_shardings"]], known["context_mesh"])
    given = [_named(sharding, mesh) for sharding in known["in_shardings"]]
    inputs = _inputs(lowered, known["all_args_info"].debug_info.arg_names)
    options = dict(inner._compiler_options_kvs)  # noqa: SLF001
    is_for_gpus = hardware.platform == "gpu" if hardware else CUDA in inner._platforms  # noqa: SLF001

    with worker.borrowed() as process:

        def using(name: str, note: str) -> DryRun:
            job = jobs.job_for(lowered, name, options)
            dump, outcome = compiling.run(job, process, None)
            structs = [_struct(inputs[n].value, s) for n, s in zip(kept, given, strict=True)]
            placed = dict(zip(kept, jobs.placed_as(outcome.inputs, structs), strict=True))
            results = jax.tree.leaves(lowered.out_info)
            open_results = [_struct(x, _named(x.sharding, mesh)) for x in results]
            returned = jobs.placed_as(outcome.outputs, open_results)
            context = _context(lowered, inputs, placed, returned, mesh, hardware)
            context = replace(context, compiler=name, target=outcome.target, note=note)
            if not outcome.outputs:  # JAX 0.9's CUDA compiler does not tell how it placed them.
                context = replace(context, successors={})
            return reading.read(dump, compiling.with_caveats(context, outcome, (), job.offloads))

        return compiling.with_best_compiler(using, chosen, is_for_gpus)


def read_compiled(compiled: Compiled, hardware: Hardware | None) -> DryRun:
    """Nothing is compiled again, so there is only the finished program to read."""
    inner: Any = compiled._executable  # noqa: SLF001
    structure: Any = compiled.in_tree
    shardings = structure.flatten_up_to(compiled.input_shardings)
    results = jax.tree.leaves(compiled.out_info)
    mesh = _mesh([*shardings, *(result.sharding for result in results)], None)
    inputs = _inputs(compiled, inner._all_args_info.debug_info.arg_names)  # noqa: SLF001
    placed = {
        number: _struct(inputs[number].value, _named(sharding, mesh))
        for number, sharding in enumerate(shardings)
        if sharding is not None  # jit drops an argument that is not read.
    }
    returned = [_struct(result, _named(result.sharding, mesh)) for result in results]
    context = _context(compiled, inputs, placed, returned, mesh, hardware)
    [device, *_] = next(x for x in [*shardings, *(r.sharding for r in results)] if x).device_set
    name = CUDA if device.platform == "gpu" else device.platform
    dump = Dump(finished=compiled.as_text() or "", totals=Totals.of(compiled.memory_analysis()))
    return reading.read(dump, replace(context, compiler=name, target=device.device_kind))


def _inputs(stage: Lowered | Compiled, labels: Sequence[str] | None) -> list[trees.Item]:
    """JAX labels each leaf like `state['w']`, which tells the name of each argument."""
    args, kwargs = stage.args_info
    names, count = [], 0
    for argument in args:
        leaves = len(jax.tree.leaves(argument))
        names.append(re.split(r"[\[.]", labels[count])[0] if labels and leaves else "args")
        count += leaves
    named = {}
    for number, (name, argument) in enumerate(zip(names, args, strict=True)):
        named[name if names.count(name) == 1 else f"{name}/{number}"] = argument
    items = {id(item.value): item for item in trees.flatten(named | kwargs)[0]}
    return [items[id(leaf)] for leaf in jax.tree.leaves(stage.args_info)]


def _context(
    stage: Lowered | Compiled,
    inputs: Sequence[trees.Item],
    placed: dict[int, jax.ShapeDtypeStruct],
    returned: Sequence[jax.ShapeDtypeStruct],
    mesh: Any,
    hardware: Hardware | None,
) -> Context:
    donated = [inputs[number] for number in placed if inputs[number].value.donated]
    args, kwargs = stage.args_info
    state = [x for x in (*args, *kwargs.values()) if any(a.donated for a in jax.tree.leaves(x))]
    result = jax.tree.unflatten(stage.out_tree, returned)
    following = call.following(list(map(call.outline, state)), result)
    successors = [
        x._replace(value=following[id(x.value)]) for x in donated if id(x.value) in following
    ]
    return Context(
        placement=read_items([inputs[n]._replace(value=struct) for n, struct in placed.items()]),
        mesh=read_mesh(mesh),
        hardware=hardware,
        compiler=CPU,
        target="",
        donated=frozenset(item.path for item in donated),
        successors=read_items(successors).by_path,
    )


def _mesh(shardings: Sequence[Any], context: Any) -> Any:
    """The first mesh that the program names, without its devices."""
    meshes = [getattr(sharding, "mesh", None) for sharding in shardings]
    for mesh in filter(None, [*meshes, context]):
        if not mesh.empty:
            return arrangement.jax_mesh(read_mesh(mesh), None)
    return arrangement.jax_mesh(_ONE_DEVICE, None)


def _named(sharding: Any, mesh: Any) -> NamedSharding:
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return NamedSharding(mesh, PartitionSpec())
    kind = None if sharding.memory_kind == "device" else sharding.memory_kind
    own = arrangement.jax_mesh(read_mesh(sharding.mesh), None)
    return NamedSharding(own, PartitionSpec(*trees.plain_entries(sharding.spec)), memory_kind=kind)


def _struct(like: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
