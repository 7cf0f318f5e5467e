"""Run `gpu_steps` on the first GPU, and record each one's time, allocator peak and profile.

    python -m benchmarks.record_gpu FOLDER [STEP ...]

The allocator's peak never falls, and autotuning raises it with scratch buffers. So each step is
compiled in one process, and run in another that finds it in JAX's compilation cache.
"""

import json
import lzma
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.gpu_steps import STEPS

WARM_UP, CALLS = 3, 10


def _compiled(name: str, cache: str) -> tuple[Any, Any]:
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A profile holds the name of each source file. Their folders are nobody else's business.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    step, arguments = STEPS[name]()
    return step.lower(*jax.eval_shape(arguments)).compile(), arguments


def _peak() -> int:
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def compile_step(name: str, cache: str) -> dict[str, Any]:
    sizes = _compiled(name, cache)[0].memory_analysis()
    return {
        "argument_bytes": sizes.argument_size_in_bytes,
        "output_bytes": sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        "temp_bytes": sizes.temp_size_in_bytes,
        "compile_peak_bytes": _peak(),
    }


def run_step(name: str, cache: str, folder: Path) -> dict[str, Any]:
    compiled, make_arguments = _compiled(name, cache)
    arguments = list(jax.block_until_ready(jax.jit(make_arguments)()))
    peak_before = _peak()

    def call() -> float:
        start = time.perf_counter()
        result = jax.block_until_ready(compiled(*arguments))
        seconds = time.perf_counter() - start
        if compiled.donate_argnums:
            arguments[0] = result[0]
        return seconds

    times = [call() for _ in range(WARM_UP + CALLS)][WARM_UP:]
    peak = _peak()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch, profiler_options=options):
            call()
        [profile] = Path(scratch).rglob("*.xplane.pb")
        (folder / f"{name}.xplane.pb.xz").write_bytes(lzma.compress(profile.read_bytes()))
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "seconds": statistics.median(times),
        "fastest_seconds": min(times),
        "slowest_seconds": max(times),
        "peak_bytes": peak,
        "peak_bytes_before_calls": peak_before,
        "limit_bytes": jax.devices()[0].memory_stats()["bytes_limit"],
    }


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "measured.json"
    records = json.loads(file.read_text()) if file.exists() else {}
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as cache:
        for name in names or STEPS:
            records[name] = fresh.submit(compile_step, name, cache).result()
            records[name] |= fresh.submit(run_step, name, cache, folder).result()
            file.write_text(json.dumps(records, indent=2) + "\n")
            print(name, f"{records[name]['seconds']:.4g} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
