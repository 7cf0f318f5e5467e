"""The table of train steps, each with one of its faults. `benchmarks.checking` plants them all."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest

import jaxviz as jv
from tests.checks.function import models
from tests.checks.function.steps import OPTIMIZERS, TABLE

# These run on every version of JAX.
SPREAD = [
    "linen-cnn-adam-float32-shard_map",
    "nnx-moe-sgd-mixed-jit",
    "equinox-mlp-adafactor-float32-shard_map",
]


def one_fault(row):
    return [row.faults[TABLE.index(row) // 2 % 2]]


@pytest.fixture(scope="module")
def quick_compiler():
    """A process in which XLA takes a third of the time, since it does not tune machine code."""
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):
        flags += " --xla_cpu_use_fusion_emitters=false"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XLA_FLAGS", flags)
            patch.setenv("JAX_PLATFORMS", "cpu")
            process.submit(start_jax).result()
        yield process


def start_jax():
    jv.setup(cpu_devices=8)


def test_the_table_covers_what_users_write():
    assert len(set(TABLE)) >= 30
    assert set(SPREAD) <= set(map(str, TABLE))
    for family in models.FAMILIES:
        rows = [row for row in TABLE if row.family == family]
        assert {row.library for row in rows} == {"linen", "nnx", "equinox"}
        assert {row.optimizer for row in rows} == set(OPTIMIZERS)
        assert len({(row.precision, row.style) for row in rows}) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [row if str(row) in SPREAD else pytest.param(row, marks=pytest.mark.once) for row in TABLE],
    ids=str,
)
def test_no_false_alarm_and_no_miss(row, quick_compiler):
    assert quick_compiler.submit(row.wrong_verdicts, one_fault(row)).result() == []
