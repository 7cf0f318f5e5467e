from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxviz as jv
from jaxviz.checks import transfers
from jaxviz.hardware.machine import Machine
from tests.helpers import output_of, python

DEVICES = jax.devices()


def test_the_real_probe_covers_every_ordered_pair():
    report = jv.check_transfers(DEVICES[:3])
    assert report.ok
    assert len({(t.source, t.destination) for t in report.transfers}) == 6
    assert "share the host's memory" in report.figure().layout.title.text


@pytest.mark.parametrize(
    ("fault", "spoil", "sizes"),
    [
        ("zeros", np.zeros_like, "every size"),
        ("garbage", np.invert, "every size"),
        ("partial", lambda x: x ^ (np.arange(x.size) == 500_000).astype(x.dtype), "at 4 MiB"),
    ],
)
def test_an_injected_fault_is_classified_with_its_direction(fault, spoil, sizes):
    def copy(array, device):
        hit = array.devices() == {DEVICES[0]} and device == DEVICES[2]
        return jax.device_put(spoil(np.asarray(array)) if hit else array, device)

    report = jv.check_transfers(DEVICES[:3], copy)
    [finding] = report.findings
    assert finding.code == "transfer-corrupt"
    assert "IOMMU" in finding.fix
    for part in (
        "cpu:0 → cpu:2",
        fault,
        sizes,
        "opposite direction is intact",
        "copy function",
    ):
        assert part in finding.message
    assert report.figure().data[0].text[0][2] == fault
    assert "injected" in report.figure().layout.title.text


def test_a_copy_that_replays_old_data_is_caught():
    first = {}
    replay = lambda array, device: jax.device_put(first.setdefault(array.size, array), device)  # noqa: E731
    assert [t.fault for t in jv.check_transfers(DEVICES[:2], replay).transfers] == [None, "garbage"]


def test_mock_gpus_of_two_models_and_a_lone_gpu(monkeypatch):
    gpus = [
        SimpleNamespace(id=n, platform="gpu", process_index=0, device_kind=kind)
        for n, kind in enumerate(["MI25", "MI60"])
    ]
    [finding] = transfers._mixed_hardware([*gpus, DEVICES[0]])
    assert finding.code == "mixed-hardware"
    assert "MI25: gpu:0; MI60: gpu:1" in finding.message
    assert not list(transfers._mixed_hardware([gpus[0], DEVICES[0]]))
    monkeypatch.setattr(transfers.machine, "attached", lambda: Machine((gpus[0],), tuple(DEVICES)))
    assert transfers.default_devices() == [gpus[0], DEVICES[0]]


def test_one_device_is_no_probe():
    report = jv.check_transfers(DEVICES[:1], progress=False)
    assert [(f.code, f.severity) for f in report.findings] == [("nothing-checked", "warning")]
    assert "leave devices out" in report.findings[0].fix
    assert "No copy was tried" in report.figure().layout.title.text


@pytest.mark.slow
def test_the_advice_for_a_lone_device_works():
    probe = "report = jv.check_transfers(progress=False); print(report.ok, report)"
    alone = output_of(python(f"import jaxviz as jv; {probe}"))
    assert "False" in alone
    assert "start Python again and call jv.setup(cpu_devices=8)" in alone
    assert "True 56 of 56" in output_of(
        python(f"import jaxviz as jv; jv.setup(cpu_devices=8); {probe}")
    )
