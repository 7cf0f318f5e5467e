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
)

# The first CPU devices pose as accelerators, since an accelerator is also JAX's default device.
STAND_INS = """
import jaxviz.hardware.machine as _machine
_cpus = _machine.setup(12).simulated
_machine.attached = lambda: _machine.Machine(_cpus[:{count}], _cpus[-8:])
"""


@pytest.mark.lab
@pytest.mark.parametrize("name", [name for name in FOUND if name != "08_exercises"])
def test_a_notebook_finds_its_fault(name):
    assertions = FOUND[name]
    if name == "02_wrong_results":
        assertions += FOUND_IN_TWO_RELEASES
    # Many people have such a flag set, and the notebooks must still get their devices.
    run_notebook(name, assertions, JAX_NUM_CPU_DEVICES="1")


@pytest.mark.lab
@pytest.mark.parametrize(("name", "count"), WITH_FEW)
def test_a_notebook_finds_its_fault_with_few_accelerators(name, count):
    # The runs above have optimised machine code, which takes longer to compile.
    flags = "--xla_backend_optimization_level=0"
    run_with_few(name, count, first_cell=STAND_INS.format(count=count), XLA_FLAGS=flags)


def test_offline_the_old_release_is_skipped_with_a_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    assert wrong_results.run_faulty_release(str(NOTEBOOKS / "02_wrong_values.py")) == []
    assert "Carrying on" in capsys.readouterr().out
