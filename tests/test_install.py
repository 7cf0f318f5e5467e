"""The command and the wheel."""

import importlib.util
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from jaxviz import cli
from tests.helpers import output_of, python

pytestmark = pytest.mark.once

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(
    p for glob in ("[0-9]*.*", "solutions/*.*") for p in ROOT.glob(f"notebooks/{glob}")
)


@pytest.mark.lab
def test_a_first_start_asks_nothing_about_news(lab):
    from tests.lab import expect

    for file in lab.home.glob("settings/*/apputils-extension/notification.*"):
        file.unlink()
    with lab.notebook("6 * 7", fresh=True) as notebook:
        expect(notebook.page.locator(".jp-OutputArea-output")).to_have_text("42")
        assert notebook.page.get_by_text("Jupyter news").count() == 0


def test_lab_keeps_the_users_own_config_path_first(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(os, "execv", lambda *_: None)
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "mine")
    cli.main(["lab", str(tmp_path)])
    mine, bundled = os.environ["JUPYTER_CONFIG_PATH"].split(os.pathsep)
    assert mine == "mine"
    assert Path(bundled, "labconfig/default_setting_overrides.json").is_file()


def test_lab_never_overwrites_an_edit(tmp_path, monkeypatch, capsys):
    started = []
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(os, "execv", lambda _, command: started.append(command))
    tour = tmp_path / "new folder" / cli.TOUR
    cli.main(["lab", str(tour.parent), "--port=8890"])
    assert tour.read_bytes() == NOTEBOOKS[0].read_bytes()
    tour.write_text("mine")
    cli.main(["lab", str(tour.parent)])
    assert tour.read_text() == "mine"
    assert "Kept your" in capsys.readouterr().out
    assert "--port=8890" in started[0]
    assert "token" not in " ".join(started[0][3:]).lower()
    with pytest.raises(SystemExit, match="Choose another folder"):
        cli.main(["lab", str(tour)])


def test_lab_without_jupyterlab_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"\[lab\] extra"):
        cli.main(["lab"])


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    [wheel] = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/jaxviz/py.typed").exists()
    assert list(tmp_path.glob("site/jaxviz/workshop/jupyter/labconfig/*.json"))
    code = """
import os, sys
os.chdir(sys.argv[1])
import jaxviz as jv, jaxviz.cli
assert "site" in jv.__file__.split(os.sep)
jv.explore((8, 8))
os.execv = print
jaxviz.cli.main(["lab", "../mine"])
"""
    output_of(python(code, tmp_path / "site"))
    assert sorted(file.name for file in (tmp_path / "mine").rglob("*.*")) == sorted(
        [file.name for file in NOTEBOOKS]
    )


@pytest.mark.parametrize(
    "path", [p for p in NOTEBOOKS if p.suffix == ".ipynb"], ids=lambda p: p.name
)
def test_notebooks_are_committed_without_outputs(path):
    if not (ROOT / ".git").exists():
        pytest.skip("Not a git checkout.")
    # The index, since running a notebook changes the working copy.
    staged = subprocess.check_output(
        ["git", "show", f":{path.relative_to(ROOT).as_posix()}"], cwd=ROOT
    )
    assert not any(cell.get("outputs") for cell in json.loads(staged)["cells"])
