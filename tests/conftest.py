import functools
import gc
import importlib.util
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxviz as jv
from tests.helpers import QUICK_XLA_FLAGS, output_of, python

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "60")),
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# XLA reads its flags when JAX starts. Compile workers and kernels inherit them.
if not os.environ.get("OPTIMIZED"):
    given = os.environ.get("XLA_FLAGS", "").removeprefix(QUICK_XLA_FLAGS)  # xdist loads this twice.
    os.environ["XLA_FLAGS"] = f"{QUICK_XLA_FLAGS} {given}".strip()

# Importing and tracing make many objects that live on, which the default threshold keeps scanning.
gc.set_threshold(50_000)

# Tests name CPU devices, so that they say the same on a machine with GPUs. Those marked gpu
# reach the GPUs from processes of their own.
jax.config.update("jax_platforms", "cpu")
jv.setup(cpu_devices=8)


@functools.cache
def has_gpu():
    code = "import jax, jaxviz; jaxviz.setup(); print('backend:', jax.default_backend())"
    return "backend: gpu" in output_of(python(code, JAX_PLATFORMS=""))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        unavailable = pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip
        unavailable("JAX finds no GPU.")


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    unavailable = pytest.fail if os.environ.get("CI") else pytest.skip
    if not all(map(importlib.util.find_spec, ("playwright", "jupyterlab"))):
        unavailable("Browser tests need the dev extra.")
    from tests.lab import find_chromium, running_lab

    if find_chromium() is None:
        unavailable("Browser tests need Chromium on PATH, or its path in CHROMIUM.")
    with running_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running
