import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxviz as jv
from jaxviz.placement.documents import VERSIONS
from tests.helpers import HOSTILE, sharded_arrays

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLAN, SNAPSHOT = FIXTURES / "jaxviz-plan-v1.json", FIXTURES / "jaxviz-placement-v1.json"


def test_every_format_version_has_a_fixture():
    expected = {f"{kind}-v{n + 1}.json" for kind, latest in VERSIONS.items() for n in range(latest)}
    assert {file.name for file in FIXTURES.glob("jaxviz-*.json")} == expected


def test_a_version_1_plan_opens_whole():
    assert jv.load(PLAN) == jv.Plan(
        {"data": 4, "model": 2},
        {"o/kernel": P(("data", "model"), None), "kernel": P(None, "model"), "bias": P()},
        logical_axes=[("embed", "data"), ("embed", None)],
        axis_types=["Auto", "Explicit"],
    )


def test_a_version_1_snapshot_opens_whole():
    placement = jv.load(SNAPSHOT)
    assert [(leaf.path, leaf.status, leaf.shard_bytes) for leaf in placement] == [
        ("boxed", "unplaced", 0),
        ("function", "not-array", 0),
        ("gone", "deleted", 0),
        ("loose", "placed", 12),
        ("offloaded", "placed", 8),
        ("planned", "placed", 4),
        ("step", "host", 0),
        ("w", "placed", 16),
        ("w_again", "placed", 16),
    ]
    assert placement["w"].index(jv.Device(3, "cpu")) == (slice(2, 4), slice(2, 4))
    assert (placement["w_again"].tied_to, placement["loose"].committed) == ("w", False)
    assert placement.bytes_per_device[jv.Device(0, "cpu")] == 28
    assert jv.Plan({"model": 2}).preview(placement)["boxed"].spec == P("model")


def test_a_version_1_snapshot_is_saved_again_as_the_latest(tmp_path):
    jv.load(SNAPSHOT).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["version"] == 2
    assert jv.load(tmp_path / "again.json") == jv.load(SNAPSHOT)


@given(arrays=st.dictionaries(st.sampled_from(HOSTILE), sharded_arrays(), max_size=3))
def test_snapshots_round_trip(tmp_path_factory, arrays):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    live = jv.inspect([arrays, arrays, np.ones(2), len])
    for placement in (live, jv.Plan("3", {"*": "data"}).preview(live)):
        placement.save(path)
        assert jv.load(path) == placement


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "plan.json"
    jv.Plan("2").save(path)

    def fill_the_disk(file, text, **_):
        file.write_bytes(text[:9].encode())
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jv.Plan("4").save(path)
    assert jv.load(path) == jv.Plan("2")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "saved.json").touch()
    path.chmod(mode)
    for record in (jv.Plan("2"), jv.inspect(np.ones(2))):
        record.save(path)
        assert path.stat().st_mode & 0o777 == mode
        assert jv.load(path) == record


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor(tmp_path, encoding):
    text = json.dumps(json.loads(PLAN.read_text()), indent="\t", sort_keys=True)
    (tmp_path / "plan.json").write_text(text, encoding=encoding, newline="\r\n")
    assert jv.load(tmp_path / "plan.json") == jv.load(PLAN)


@pytest.mark.parametrize(
    ("source", "old", "new", "cause"),
    [
        (PLAN, b'"version": 1', b'"version": 2', "newer.*Upgrade"),
        (PLAN, b'"version": 1', b'"version": true', "corrupt"),
        (PLAN, b"jaxviz-plan", b"other", "not a jaxviz file"),
        (PLAN, b"]\n}", b"", "not valid JSON"),
        (PLAN, b"{", b"\x93NUMPY", "not valid JSON"),
        (PLAN, b'"rules"', b'"rule"', "unknown field `rule`"),
        (PLAN, b'"size": 4', b'"size": 4, "size": 8', "appears twice"),
        (PLAN, b'"size": 4', b'"size": 0', r"mesh\[0\].size"),
        (PLAN, b'"size": 4', b'"size": 999999999', "limit"),
        (PLAN, b'"name": "model"', b'"name": "data"', "repeats an axis"),
        (SNAPSHOT, b'["step", 6', b'["step", 66', "layout 66"),
        (SNAPSHOT, b'["step"', b'["loose"', "two leaves"),
        (SNAPSHOT, b'7, "w"]', b'7, "x"]', "tied to 'x'"),
        (SNAPSHOT, b"[8, 4]", b"[7, 4]", "does not divide"),
        (SNAPSHOT, b'"size": 4', b'"size": 2', "another number"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, source, old, new, cause):
    assert old in source.read_bytes()
    (tmp_path / "bad.json").write_bytes(source.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"bad.json.*{cause}"):
        jv.load(tmp_path / "bad.json")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match="past the limit"):
        jv.load(tmp_path / "weights.bin")


@pytest.mark.parametrize("kind", ["plan", "placement", "run"])
@pytest.mark.parametrize("name", ["pipe", "link"])
def test_saving_leaves_a_pipe_alone(kind, name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(FileExistsError, match="is a pipe"):
        jv.load(FIXTURES / f"jaxviz-{kind}-v1.json").save(tmp_path / name)
    assert [file.is_fifo() for file in tmp_path.iterdir()] == [True, True]
