"""The notebooks, on simulated devices."""

import pytest

from jaxviz.workshop import wrong_results
from tests.workshop.notebooks import (
    FOUND,
    FOUND_IN_TWO_RELEASES,
    NOTEBOOKS,
    WITH_FEW,
    run_notebook,
    run_with_few,
    running_kernel,
)

# The first CPU devices pose as accelerators, since an accelerator is also JAX's default device.
STAND_INS = """
%reset -f
import jax as _jax, jaxviz.hardware.machine as _machine
_machine.setup()
_cpus = _jax.devices("cpu")
_posing = _machine.Machine(tuple(_cpus[:{count}]), tuple(_cpus[-8:]))
_machine.attached = lambda posing=_posing: posing  # This outlives the next reset.
"""


@pytest.fixture(scope="module")
def shared_kernel():
    """It keeps its imports and compiled programs from one notebook to the next, but no names."""
    with running_kernel(JAX_NUM_CPU_DEVICES="12") as kernel:
        yield kernel


@pytest.mark.lab
@pytest.mark.parametrize("name", [name for name in FOUND if name != "08_exercises"])
def test_a_notebook_finds_its_fault(name):
    assertions = FOUND[name]
    if name == "02_wrong_results":
        assertions += FOUND_IN_TWO_RELEASES
    # Many people have such a flag set, and the notebooks must still get their devices.
    environment = {"JAX_NUM_CPU_DEVICES": "1"}
    if name != "07_design_a_mesh":  # It compiles a dozen large models.
        environment["XLA_FLAGS"] = ""  # As users run them.
    run_notebook(name, assertions, **environment)


@pytest.mark.lab
@pytest.mark.parametrize(("name", "count"), WITH_FEW)
def test_a_notebook_finds_its_fault_with_few_accelerators(name, count, shared_kernel):
    run_with_few(shared_kernel, name, count, first_cell=STAND_INS.format(count=count))


def test_offline_the_old_release_is_skipped_with_a_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    assert wrong_results.run_faulty_release(str(NOTEBOOKS / "02_wrong_values.py")) == []
    assert "Carrying on" in capsys.readouterr().out
