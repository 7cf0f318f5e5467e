from types import SimpleNamespace

import jax
import pytest

import jaxviz as jv
from jaxviz.hardware.machine import Machine, require_memory
from tests.helpers import output_of, python


class FakeGpu(SimpleNamespace):
    platform, device_kind, process_index = "gpu", "Mock GPU", 0
    __hash__ = object.__hash__

    def memory_stats(self):
        return {"bytes_limit": 3 * 2**30, "bytes_in_use": 2**30}


@pytest.mark.slow
def test_importing_and_planning_start_no_backend():
    code = """
import os, sys, jax, jaxviz as jv
tree = {"w": jax.ShapeDtypeStruct((64, 64), "float32"), "step": 0}
jv.device_map(jv.Plan.preset("fsdp", tree, 64).preview(tree))
assert not {"flax", "ipywidgets"} & set(sys.modules)
jv.setup(cpu_devices=3)
print(len(jv.setup().devices()), os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
"""
    assert output_of(python(code)).split() == ["3", "false"]


@pytest.mark.slow
def test_the_users_own_choices_stand():
    code = """
import os, jaxviz as jv
print(len(jv.setup().simulated), os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
"""
    process = python(
        code,
        XLA_PYTHON_CLIENT_PREALLOCATE="true",
        XLA_FLAGS="--xla_force_host_platform_device_count=5",
    )
    assert output_of(process).split() == ["5", "true"]


def test_a_second_call_is_safe_and_a_late_one_says_what_to_do():
    assert jv.setup() == jv.setup(cpu_devices=8) == jv.setup(cpu_devices=4)
    with pytest.raises(RuntimeError, match=r"too late.*Restart the kernel"):
        jv.setup(cpu_devices=16)


@pytest.mark.parametrize("number", [0, "8", 10**6])
def test_a_bad_count_is_refused(number):
    with pytest.raises(ValueError, match=r"whole number|limit"):
        jv.setup(cpu_devices=number)


def test_accelerators_are_preferred_when_there_are_enough():
    gpus = (FakeGpu(id=0), FakeGpu(id=1))
    machine = Machine(gpus, tuple(jax.devices()))
    assert machine.devices(2) == machine.devices() == list(gpus)
    assert machine.devices(4) == jax.devices()[:4]
    assert "Real: 2 × Mock GPU" in str(machine)
    assert "Simulated: 8 CPU devices" in str(machine)


def test_accelerator_memory_is_checked_against_what_is_free():
    require_memory({FakeGpu(id=1): 2 * 2**30})
    with pytest.raises(MemoryError, match=r"2.5 GiB of gpu:1, and 2 GiB is free"):
        require_memory({FakeGpu(id=1): 5 * 2**29})
