"""The pins, and what keeps a prepared laptop off the network."""

import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from jaxviz import cli
from jaxviz.workshop import wrong_results

pytestmark = pytest.mark.once

ROOT = Path(__file__).parent.parent
TEXT = (ROOT / "constraints.txt").read_text(encoding="utf-8")
LINES = [line for line in TEXT.splitlines() if not line.startswith("#")]
SYSTEMS = [("linux", "Linux", "posix"), ("darwin", "Darwin", "posix"), ("win32", "Windows", "nt")]


def test_the_file_holds_exact_versions_and_no_address():
    assert "//" not in TEXT
    assert not [line for line in LINES if not re.fullmatch(r"[\w.-]+==[\w.]+( ; .+)?", line)]


def test_every_laptop_gets_the_same_numerical_libraries():
    [jax] = re.findall(r"PINNED_JAX := (.+)", (ROOT / "Makefile").read_text(encoding="utf-8"))
    assert {f"jax=={jax}", f"jaxlib=={jax}"} <= set(LINES)
    unconditional = {line.partition("==")[0] for line in LINES if ";" not in line}
    assert {"flax", "numpy", "optax"} <= unconditional


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system[0])
def test_the_pins_satisfy_every_extra(python, system):
    laptop = dict(zip(("sys_platform", "platform_system", "os_name"), system, strict=True))
    laptop |= {"python_version": python, "python_full_version": f"{python}.9"}

    def applying(lines):
        return [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(laptop)]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    pins = {pin.name: next(iter(pin.specifier)).version for pin in applying(LINES)}
    for wanted in applying(line for group in groups for line in group):
        if wanted.name != project["name"]:
            pin = pins.get(canonicalize_name(wanted.name))
            assert pin, f"{wanted} has no pin. Run: make constraints"
            assert pin in wanted.specifier, f"{wanted} has pin {pin}. Run: make constraints"


@pytest.mark.parametrize(("pinned", "installs"), [("1", [True, True]), ("0", [False])])
def test_pinning_reaches_an_environment_that_is_already_installed(tmp_path, pinned, installs):
    (tmp_path / ".installed").touch()
    steps = subprocess.check_output(
        ["make", "--dry-run", "prepare", f"VENV={tmp_path}", "JAX=cpu", f"PINNED={pinned}"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"]},
        text=True,
    ).splitlines()
    assert ["constraints.txt" in step for step in steps if "pip install" in step] == installs
    assert steps[-1].endswith("jaxviz prepare")


def test_prepare_fails_aloud_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path))
    with pytest.raises(SystemExit, match="needs a network"):
        cli.main(["prepare"])


def test_a_cached_release_is_run_without_asking_the_index(monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(wrong_results, "_run", commands.append)
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["prepare"])
    [command] = commands
    assert "--offline" in command
    assert Path(command[-1]).is_file()
    assert "Ready" in capsys.readouterr().out


def test_an_option_of_the_user_replaces_an_offline_default(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    cli.main(["lab", str(tmp_path), "--LabApp.extension_manager=pypi"])
    assert [x for x in started if "extension_manager" in x] == ["--LabApp.extension_manager=pypi"]
    assert "--LabApp.news_url=None" in started


def test_on_windows_lab_waits_for_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(subprocess, "call", lambda command: 3)
    monkeypatch.delattr(os, "execv")
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match=r"^3$"):
        cli.main(["lab", str(tmp_path)])
