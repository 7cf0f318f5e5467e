import math
import os
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

HOSTILE = ["<img src=x onerror=alert(1)>", "$x$", "a'b", 'a"b\\', "%{z}", "[0]*", "a\nb", "é 層"]
MESH_SHAPES = [(1,), (2,), (8,), (4, 2), (2, 4), (2, 3), (1, 4), (2, 2, 2), (2, 1, 3)]

# Tests compile thousands of programs, and run each briefly or never, so what counts is how fast XLA
# makes machine code. The last flag does most: the older fusion emitters take a fifth of the time.
# JAX 0.12 has only the newer ones, and ignores it.
QUICK_XLA_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)


def mesh_of(sizes=None, devices=None, kind=AxisType.Auto):
    sizes = sizes or {"data": 4, "model": 2}
    devices = devices or jax.devices()[: math.prod(sizes.values())]
    grid = np.array(devices).reshape(tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(kind,) * len(sizes))


def put(shape, *spec, mesh=None, dtype="float32"):
    values = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    return jax.device_put(values, NamedSharding(mesh or mesh_of(), P(*spec)))


def struct(*shape, dtype="float32", sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def real_bytes(arrays):
    """Bytes on each device id, from the buffers themselves."""
    totals = Counter()
    for array in arrays:
        for shard in array.addressable_shards:
            totals[shard.device.id] += shard.data.nbytes
    return dict(totals)


def python(code, *arguments, **environment):
    """Start a fresh interpreter with none of this one's JAX settings."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=clean | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    with process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output


mesh_sizes = st.sampled_from(MESH_SHAPES).map(lambda shape: dict(zip("abc", shape, strict=False)))


@st.composite
def fitting(draw, sizes, max_rank=6):
    """A shape, and a spec that divides it."""
    rank = draw(st.integers(0, max_rank))
    axes = [[] for _ in range(rank)]
    for axis in draw(st.permutations(list(sizes))):
        if (dimension := draw(st.integers(-1, rank - 1))) >= 0:
            axes[dimension].append(axis)
    multiples = st.sampled_from([1, 1, 1, 2, 2, 3, 3, 0])
    shape = tuple(math.prod(sizes[axis] for axis in names) * draw(multiples) for names in axes)
    return shape, P(*(tuple(names) or None for names in axes))


@st.composite
def sharded_arrays(draw):
    sizes = draw(mesh_sizes)
    devices = draw(st.permutations(jax.devices()))[: math.prod(sizes.values())]
    mesh = mesh_of(sizes, devices, draw(st.sampled_from([AxisType.Auto, AxisType.Explicit])))
    shape, spec = draw(fitting(sizes))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "int8", "bool", "complex64"]))
    return put(shape, *spec, mesh=mesh, dtype=dtype)


keys = st.sampled_from(["w", "a", "a/w", "0", "1", "l0", "l10", "*", "[0]", " w", "'w'", "$x$"])
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), max_size=3).map(tuple)


def trees_of(leaves):
    nest = lambda inner: st.dictionaries(keys, inner, min_size=1, max_size=4)  # noqa: E731
    return nest(st.recursive(leaves, nest, max_leaves=6))


any_trees = trees_of(shapes.map(lambda shape: np.ones(shape, "float32")))
any_axes = st.sampled_from(["a", "b", "c", "nope"])
any_specs = st.lists(st.none() | any_axes | st.tuples(any_axes, any_axes), max_size=3)
any_rules = st.dictionaries(st.sampled_from(["w", "a/w", "*", "l*/w", "a/*", "0", "x"]), any_specs)
