import dataclasses
import pickle

import pytest

import jaxviz as jv
from tests.test_results import RESULTS

PATHS = ("embedding/weight", "layers/0/router", "layers/1/router", "model.embedding.weight")
WASTE = jv.Finding("large-replicated", "warning", PATHS, "message", "fix")
IDLE = jv.Finding("idle-gpus", "warning", (), "message", "fix")
REPORT = jv.Report([WASTE, IDLE])


def card(report):
    return report._repr_mimebundle_()["text/html"]


@pytest.mark.parametrize(
    ("glob", "matched"),
    [
        (None, [0, 1, 2, 3]),
        ("*", [0, 1, 2, 3]),
        ("embedding", [0, 3]),
        (" layers/ ", [1, 2]),
        ("layers/*/router", [1, 2]),
        ("1/router", [2]),
        ("outer", []),
        ("", []),
    ],
)
def test_a_glob_parts_a_finding_and_loses_no_path(glob, matched):
    report = REPORT.ignoring("large-replicated", glob)
    ignored = [path for finding in report.ignored for path in finding.paths]
    kept = [path for finding in report.findings for path in finding.paths]
    assert ignored == [PATHS[index] for index in matched]
    assert sorted(ignored + kept) == sorted(PATHS)
    assert IDLE in report.findings
    assert len(report.findings) == (2 if kept else 1)


def test_the_rest_still_fails_and_calls_add_up():
    report = REPORT.ignoring(" Large-Replicated")
    with pytest.raises(AssertionError, match="idle-gpus"):
        report.raise_if_failed()
    assert report.ignoring("idle-gpus", "*") == report  # It is about no leaf.
    assert report.ignoring("deleted") == report
    report.ignoring("idle-gpus").raise_if_failed()
    assert report.ignoring("idle-gpus").ignored == (WASTE, IDLE)


@pytest.mark.parametrize("arguments", [(["a", "b"],), (WASTE,), ("a", ["x", "y"])])
def test_lists_are_refused(arguments):
    with pytest.raises(TypeError, match="call it again"):
        REPORT.ignoring(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report", "specs", "function", "transfers", "launch", "dry run"])
def test_every_report_keeps_its_type_and_says_what_was_ignored(name):
    finding = dataclasses.replace(WASTE, paths=("<b>router",))
    before = dataclasses.replace(RESULTS[name](), findings=[finding])
    after = pickle.loads(pickle.dumps(before.ignoring("large-replicated")))
    assert type(after) is type(before)
    assert (before.ok, after.ok) == (False, True)
    assert "Ignored: warning  large-replicated  <b>router" in str(after)
    assert "Ignored: warning  large-replicated  &lt;b&gt;router" in card(after)
    assert type(after.figure()) is type(before.figure())
