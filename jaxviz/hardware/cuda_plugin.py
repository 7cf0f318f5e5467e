"""Loading JAX's CUDA plugin on a machine with no GPU, where it serves as a compiler alone."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
_CHATTER = (b"Could not find cuda drivers", b"before absl::InitializeLog()")


@cache
def installed() -> EntryPoint | None:
    return next((p for p in entry_points(group="jax_plugins") if "xla_cuda" in p.name), None)


@contextmanager
def quietly() -> Iterator[None]:
    """While JAX starts, keep the plugin from failing and from reporting the absent driver.

    The plugin writes from C++ and obeys no log level, so this filters stderr itself.
    """
    if installed() is None or any(Path(file).exists() for file in _DRIVER_FILES):
        yield
        return
    os.environ.setdefault(SKIP_CHECK, "1")
    with tempfile.TemporaryFile() as log, os.fdopen(os.dup(2), "wb") as stderr:
        sys.stderr.flush()
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            stderr.writelines(line for line in log if not any(text in line for text in _CHATTER))
