"""A dry run against a bare compile, in a process of its own so that its peak memory can be read."""

import resource
import statistics
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.compiler import backends
from jaxviz.models import training

MODEL = "llama-3-70b"


def measure(compiler: str) -> tuple[float, float, int]:
    """Median seconds of a dry run and of a bare compile, and peak bytes after the first."""
    jv.setup()
    tree = {
        "state": training.abstract_state(MODEL),
        "batch": jax.ShapeDtypeStruct((64, 2048), "int32"),
    }
    plan = jv.Plan.preset("fsdp + tensor parallel", tree, 512)
    step = training.make_step(MODEL, P("data"))
    mesh = Mesh(np.reshape(backends.devices_for(compiler, 512), (64, 8)), tuple(plan.mesh))
    arrays = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P(*x.spec or ())))
        for x in plan.preview(tree)
    ]
    placed = jax.tree.unflatten(jax.tree.structure(tree), arrays)

    def ours() -> None:
        options = {"plan": plan, "hardware": "h100", "donate_argnums": 0, "compiler": compiler}
        jv.dry_run(step, tree["state"], tree["batch"], **options)

    def bare() -> None:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jax.jit(step, donate_argnums=0).lower(placed["state"], placed["batch"]).compile()

    def seconds(work: Callable[[], None]) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    ours()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pairs = [(seconds(ours), seconds(bare)) for _ in range(5)]
    dry, plain = map(statistics.median, zip(*pairs, strict=True))
    return dry, plain, peak * (1 if sys.platform == "darwin" else 1024)
