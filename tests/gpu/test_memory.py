"""A dry run's memory against a real run's."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import output_of, python

ROOT = Path(__file__).parents[2]


def measured(platforms, width, donate, shard_weights):
    code = f"from tests.gpu.peak import measure; measure({width}, {donate}, {shard_weights})"
    path = os.pathsep.join([str(ROOT), *sys.path])
    output = output_of(python(code, JAX_PLATFORMS=platforms, PYTHONPATH=path))
    [line] = [line for line in output.splitlines() if line.startswith('{"dry_run"')]
    return json.loads(line)


@pytest.mark.gpu
@pytest.mark.parametrize("donate", [False, True], ids=["kept", "donated"])
@pytest.mark.parametrize("shard_weights", [False, True], ids=["replicated", "sharded"])
def test_a_dry_run_is_within_a_tenth_of_the_allocators_peak(donate, shard_weights):
    memory = measured("", 2048, donate, shard_weights)
    if memory["peak"] is None:
        pytest.skip("This GPU's allocator keeps no statistics.")
    assert memory["dry_run"] == pytest.approx(memory["peak"], rel=0.1)


@pytest.mark.slow
def test_the_same_measurement_runs_on_simulated_devices():
    """The CPU's allocator keeps no peak, so the executable that really ran stands in for it."""
    memory = measured("cpu", 64, donate=True, shard_weights=True)
    assert memory["dry_run"] == pytest.approx(memory["compiled"], rel=0.1)
