"""The notebooks, on simulated devices."""

import pytest

from jaxviz.workshop import wrong_results
from tests.workshop.notebooks import FOUND, NOTEBOOKS, run_notebook


@pytest.mark.lab
@pytest.mark.parametrize("name", FOUND)
def test_a_notebook_finds_its_fault(name):
    run_notebook(name, FOUND[name])


def test_offline_the_old_release_is_skipped_with_a_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    assert wrong_results.run_faulty_release(str(NOTEBOOKS / "02_wrong_values.py")) == []
    assert "Carrying on" in capsys.readouterr().out
