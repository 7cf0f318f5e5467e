"""The table of train steps, each with one of its faults. `benchmarks.checking` plants them all."""

import pytest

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
def test_no_false_alarm_and_no_miss(row):
    assert row.wrong_verdicts(one_fault(row)) == []
