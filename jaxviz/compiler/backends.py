"""The CPU and CUDA compilers. Every use of an experimental part of JAX to compile is here."""

import math
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from jaxviz.compiler import dump
from jaxviz.hardware import cuda_plugin

CPU, CUDA = "cpu", "cuda"
_GPUS_PER_HOST = 8
_CACHE_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_ONE_AT_A_TIME = threading.Lock()


def devices_for(compiler: str, number: int) -> list[Any]:
    """Devices to compile for. Nothing can be run on them unless this machine has enough."""
    with cuda_plugin.quietly():
        if compiler == CUDA:
            return _absent_h100s(math.ceil(number / _GPUS_PER_HOST))[:number]
        cpus = jax.local_devices(backend=CPU)
    # With too few devices, list one many times: XLA partitions the step just the same.
    return cpus[:number] if number <= len(cpus) else cpus[:1] * number


@lru_cache(maxsize=4)
def _absent_h100s(hosts: int) -> list[Any]:
    if (plugin := cuda_plugin.installed()) is None:
        raise ModuleNotFoundError(
            "The CUDA compiler is not installed. On Linux, install jaxviz-explorer with its "
            "cuda-compiler extra, which needs no GPU. Or pass compiler='cpu'."
        )
    target = Path(__file__).with_name("h100.txtpb").read_text(encoding="utf-8")
    options = {"target_config": target, "topology": f"1x{hosts}x{_GPUS_PER_HOST}"}
    try:
        return topologies.get_topology_desc("h100", CUDA, **options).devices
    except NotImplementedError:  # When JAX started, the plugin gave up for lack of CUDA libraries.
        os.environ[cuda_plugin.SKIP_CHECK] = "1"
        plugin.load().initialize()
        return topologies.get_topology_desc("h100", CUDA, **options).devices


def compile_lowered(compiler: str, lowered: jax.stages.Lowered) -> dump.Dump:
    with _nothing_cached(), tempfile.TemporaryDirectory() as folder:
        options = dump.options(folder)
        if compiler == CPU:
            options["xla_backend_optimization_level"] = 0  # The machine code is never run.
        compiled = lowered.compile(compiler_options=options)
        return dump.read_folder(folder, dump.Totals.of(compiled.memory_analysis()))


@contextmanager
def _nothing_cached() -> Iterator[None]:
    """Keep these programs, which can never run, out of the user's compilation cache."""
    with _ONE_AT_A_TIME:
        threshold = jax.config.values[_CACHE_THRESHOLD]
        jax.config.update(_CACHE_THRESHOLD, math.inf)
        try:
            yield
        finally:
            jax.config.update(_CACHE_THRESHOLD, threshold)
