"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests import released

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("interface-*.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)


@pytest.fixture(scope="module")
def today():
    return released.interface()


def breaks(old, new):
    """How a call that suited the `old` parameters could fail, or change, under the `new` ones."""
    required = [name for name, _, default in old if default is None]
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    found = [f"lost {parameter}" for parameter in old if parameter not in new]
    for name, kind, default in new:
        is_new = [name, kind, default] not in old
        if is_new and default is None and not kind.startswith("VAR_"):
            found.append(f"requires {name}")
    positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
    if new[: len(positional)] != positional:
        found.append("reordered")
    return found


@pytest.mark.slow
@each_release
def test_every_released_name_takes_the_same_calls(release, today):
    for name, parameters in json.loads(release.read_text())["names"].items():
        assert name in today["names"]
        if parameters is None:
            assert today["names"][name] is None, name
        else:
            assert breaks(parameters, today["names"][name]) == [], name


@each_release
def test_every_released_command_takes_the_same_options(release, today):
    for command, options in json.loads(release.read_text())["commands"].items():
        for option, choices in options.items():
            assert set(choices) <= set(today["commands"][command][option])


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, False),
        (lambda a=0, b=1: 0, False),
        (lambda a, b=2: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda x, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
    ],
)
def test_a_break_is_noticed(new, is_broken):
    old = released.parameters(lambda a, b=1: 0)
    assert bool(breaks(old, released.parameters(new))) == is_broken
