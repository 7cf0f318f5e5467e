"""No name of the user's reaches a terminal as a control character."""

from dataclasses import replace

import jax
import pytest
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from tests.helpers import struct

NAME = "a\x1b[2J\x07\r\x9b\u202e"


def assert_printable(*records):
    for record in records:
        for text in (str(record), repr(record)):
            assert text.replace("\n", "").isprintable(), type(record)


def test_in_trees_plans_and_findings():
    tree = {NAME: struct(6, 8)}
    plan = jv.Plan({NAME: 4}, {"*": P(NAME)}, logical_axes={NAME: NAME})
    placement, report = plan.preview(tree), jv.check(plan.preview(tree))
    assert "a\\x1b[2J" in str(placement)
    assert_printable(plan, plan.repair(tree), plan.device_mesh, jv.Hardware(NAME, 1e9))
    assert_printable(jv.inspect(tree), placement, *placement, report, *report.findings)
    with pytest.raises(Exception, match=r"a\\x1b") as raised:
        report.raise_if_failed()
    assert_printable(raised.value)


def test_in_a_run():
    def step(tree):
        with jax.named_scope(NAME):
            return (tree[NAME] @ tree[NAME]).sum()

    step.__name__ = NAME
    given = jv.Step(step, {NAME: struct(1024, 1024)})
    run = jv.dry_run(given, plan=jv.Plan("data=8", {"*": "data"}), hardware=jv.Hardware(NAME, 1e6))
    run = replace(run, sources=dict.fromkeys(run.sources, f"{NAME}\n" * 99))
    assert_printable(given, run, run.listing(), run.values, run.compare(run), *run.findings)
    assert_printable(*run.listing(), *run.values, *run.peak, *run.work, *run.collectives)
