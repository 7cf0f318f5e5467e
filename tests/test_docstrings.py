"""Shift+Tab is how people learn the library, so every public docstring is complete and runs."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxviz as jv
from tests.public import names, results

API = (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8")


def public():
    """Every importable function and class, and the documented methods of those and of results."""
    found = {name: value for name, value in names().items() if callable(value)}
    for kind, result in results().items():
        for row in re.findall(rf"^\| `?{kind}(?:[`(][^|]*)? \| (.*)", API, re.MULTILINE):
            if type(result) not in found.values():
                found[kind] = type(result)
            for name in re.findall(r"`(\w+)`", row):
                if inspect.ismethod(method := getattr(result, name)):
                    found[f"{kind}.{name}"] = method
    return found


PUBLIC = public()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_its_arguments_its_result_and_an_example(name):
    value = PUBLIC[name]
    text = inspect.getdoc(value) or ""
    assert ">>>" in text
    if inspect.isclass(value):
        assert re.search("Args:|Attributes:", text)
        return
    signature = inspect.signature(value)
    for parameter in signature.parameters:
        assert re.search(rf"^ +\**{parameter}:", text, re.MULTILINE), parameter
    assert "Returns:" in text or signature.return_annotation in (None, "None")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"jv": jv, "jax": jax, "jnp": jnp, "np": np, "P": jax.P}
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), given, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
