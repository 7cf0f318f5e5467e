"""Loading JAX's CUDA plugin on a machine with no GPU, where it serves as a compiler alone."""

import os
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")


@cache
def installed() -> EntryPoint | None:
    return next((p for p in entry_points(group="jax_plugins") if "xla_cuda" in p.name), None)


def allow_no_gpu() -> None:
    """Call this before JAX starts. Without a GPU, the plugin would log an error about libraries."""
    if installed() and not any(Path(file).exists() for file in _DRIVER_FILES):
        os.environ.setdefault(SKIP_CHECK, "1")
