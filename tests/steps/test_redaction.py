"""Which of the user's files are read, and how much of them leaves the process."""

import importlib
import json
import pickle
import re
import sys
import warnings

import jax
import pytest

import jaxviz as jv
from jaxviz.steps.source_text import Code
from tests.helpers import output_of, python, struct
from tests.steps.scripts import SAVED_RUN, edited, run_of

PLAN = jv.Plan("data=8", {"*": "data"})
PROJECT = {
    "text/layers.py": "KEY = 'SECRET'\ndef apply(x):\n    # SECRET\n    return x @ x\n",
    "vision/layers.py": "def apply(x, key='SECRET'):\n    return (x * 2).sum()\n",
    "net.py": """\
import jax
from text import layers as text
from vision import layers as vision

def step(x):
    x = jax.lax.while_loop(lambda x: x.sum() < 9, text.apply, text.apply(x))
    unused = "SECRET"
    return vision.apply(x)

class Model:
    def __call__(self, x):
        y = text.apply(x)
        return vision.apply(y)

inner = jax.jit(text.apply)

def outer(x):
    return inner(x)
""",
    "launch.py": """\
import jax

def lower(fn, x):
    return jax.jit(fn).lower(x), "SECRET"

def main(fn, x):
    return lower(fn, x)[0]  # SECRET
""",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "checkout"
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("net", "launch", "text", "vision", "text.layers", "vision.layers"):
        sys.modules.pop(name, None)


def modules():
    return map(importlib.import_module, ("net", "launch"))


def exports(run, folder):
    run.save(folder / "run.json")
    loaded = jv.load(folder / "run.json")
    yield (folder / "run.json").read_text()
    yield loaded.listing()._repr_mimebundle_()["text/html"]
    yield from (str(pickle.dumps(record)) for record in (run, run.listing()))


def codes(run):
    return {line.source: line.code.strip() for line in run.listing()}


@pytest.mark.parametrize("way", ["function", "lowered", "object", "compiled", "dump", "cached"])
def test_an_export_holds_only_the_steps_lines_under_relative_names(project, tmp_path, way):
    (net, launch), x = modules(), struct(8, 8)
    if way == "function":
        run = jv.dry_run(net.step, x, plan=PLAN)
        assert re.search(r" at (net|text/layers).py:\d", str(run.findings))
    elif way == "dump":
        launch.main(net.step, x).compile({"xla_dump_to": str(tmp_path / "dump")})
        run = jv.read_dump(tmp_path / "dump", sources=project)
    elif way == "cached":  # JAX keeps the trace of `inner` that the launcher caused.
        launch.main(lambda x: net.inner(x), x)
        run = jv.dry_run(launch.main(net.outer, x))
    else:
        lowered = launch.main(net.Model() if way == "object" else net.step, x)
        run = jv.dry_run(lowered.compile() if way == "compiled" else lowered)
    assert set(run.sources) <= {"net.py", "text/layers.py", "vision/layers.py", "layers.py"}
    assert "net.py" in run.sources
    saved, *others = exports(run, tmp_path)
    assert "return x @ x" in saved
    for text in (saved, *others):
        assert "return x @ x" in text or way == "compiled"  # That has no values to list.
        for leak in ("SECRET", str(tmp_path), "launch.py", "test_redaction", sys.prefix):
            assert leak not in text
    loaded = jv.load(tmp_path / "run.json")
    assert (loaded, codes(loaded)) == (run, codes(run))
    assert loaded.figure("peak").layout.yaxis.ticktext == run.figure("peak").layout.yaxis.ticktext


@pytest.mark.slow
def test_a_launchers_own_use_of_a_jax_function_is_no_line_of_the_step(tmp_path):
    script = """
import sys, jax, jaxviz as jv
jv.setup()
x = jax.ShapeDtypeStruct((8, 8), "float32")
def prepare(x):
    return jax.numpy.where(x > 0, x, x)  # SECRET
def step(x):
    return jax.numpy.where(x > 1, x, x @ x)
jax.jit(prepare).lower(x)
jv.dry_run(jax.jit(step).lower(x)).save(sys.argv[2])
"""
    (tmp_path / "job.py").write_text(script)
    start = "import runpy, sys; runpy.run_path(sys.argv[1])"
    output_of(python(start, tmp_path / "job.py", tmp_path / "run.json"))
    assert "SECRET" not in (tmp_path / "run.json").read_text()
    assert set(codes(jv.load(tmp_path / "run.json"))) == {"job.py:8"}


def test_a_version_1_run_is_saved_again_without_its_files_and_its_launcher(tmp_path):
    document = SAVED_RUN.read_text().replace('["/team/m', '["/team/run.py:1", "/team/m')
    document = json.loads(document)
    document["sources"]["/team/run.py"] = "lower(token='SECRET')\n"
    finding = {"code": "partly-checked", "severity": "note", "paths": [], "fix": ""}
    message = "Left out: the FLOPs (a form), at /team/model.py:6 and /team/other.py:2."
    document["findings"] = [finding | {"message": message}]
    (tmp_path / "old.json").write_text(json.dumps(document))
    (old := jv.load(tmp_path / "old.json")).save(tmp_path / "new.json")
    text, new = (tmp_path / "new.json").read_text(), jv.load(tmp_path / "new.json")
    assert not any(x in text for x in ("/team", "SECRET", "run.py", "import jax", "named_scope"))
    assert "at model.py:6 and other.py:2" in new.findings[0].message
    assert codes(new)["model.py:13"] == "h = jnp.tanh(h)"
    assert old.flops is new.flops is None


def test_a_version_2_run_opens_whole():
    old, run = jv.load(SAVED_RUN), jv.load(SAVED_RUN.with_name("jaxviz-run-v2.json"))
    assert (run.flops, run.total_bytes) == (old.flops, old.total_bytes)
    assert codes(run) == {x.removeprefix("/team/"): code for x, code in codes(old).items()}
    assert "model.py, in loss" in str(run.listing())


@pytest.mark.parametrize("version", [1, 2])
def test_a_baseline_of_either_version_is_matched_line_by_line(version):
    baseline = jv.load(SAVED_RUN.with_name(f"jaxviz-run-v{version}.json"))
    script = "\n\n" + edited("jnp.tanh(h)", 'jnp.tanh(h @ layer["down"] @ layer["up"])')
    report = run_of(script, "/ci/model.py", layers=2).compare(baseline)
    [message] = [x.message for x in report.findings if x.paths == ("flops",)]
    assert "model.py:15" in message
    assert message.count("(new)") == 1  # The line of `dense` moved, and is known again.


def test_opening_a_saved_run_reads_no_local_file(tmp_path):
    (tmp_path / "model.py").write_text("SECRET = 1\n" * 30)
    document = json.loads(SAVED_RUN.read_text().replace("/team", str(tmp_path)))
    (tmp_path / "run.json").write_text(json.dumps(document | {"sources": {}}))
    assert set(codes(jv.load(tmp_path / "run.json")).values()) == {""}


def dump_naming(file, folder):
    names = {}
    exec(compile("def step(x):\n    return x @ x\n", str(file), "exec"), names)
    jax.jit(names["step"]).lower(struct(8, 8)).compile({"xla_dump_to": str(folder)})
    return folder


def test_a_dump_gets_no_source_from_outside_the_given_folder(tmp_path, monkeypatch):
    (secret := tmp_path / "settings.py").write_text("SECRET = 1\n" * 3)
    (code := tmp_path / "code").mkdir()
    (code / "link.py").symlink_to(secret)
    (code / "up").symlink_to(tmp_path)
    (code / "token.txt").write_text("SECRET = 1\n" * 3)
    monkeypatch.chdir(code)
    named = [secret, "../settings.py", "link.py", "up/settings.py", "token.txt"]
    for number, file in enumerate(named):
        folder = dump_naming(file, tmp_path / f"dump{number}")
        for run in (jv.read_dump(folder), jv.read_dump(folder, sources=".")):
            assert set(codes(run).values()) == {""}
            assert "sources=" in run._repr_mimebundle_()["text/html"]
    with pytest.raises(NotADirectoryError, match="no folder"):
        jv.read_dump(folder, sources="absent")


@pytest.mark.parametrize("file", ["/job/17/src/net.py", "C:\\job\\src\\net.py", "src/net.py"])
def test_a_dump_from_another_machine_finds_its_files(tmp_path, file):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/net.py").write_text("def step(x):\n    return x @ x\n")
    (tmp_path / "net.py").write_text("another\nfile\n")
    run = jv.read_dump(dump_naming(file, tmp_path / "dump"), sources=tmp_path)
    assert list(codes(run).values()) == ["return x @ x"]


def test_text_is_fresh_after_a_reload_and_an_older_run_keeps_its_own(project):
    layers = importlib.import_module("text.layers")
    old = jv.dry_run(layers.apply, struct(8, 8), plan=PLAN)
    (project / "text/layers.py").write_text("def apply(x):\n    h = x @ x\n    return h + 1\n")
    new = jv.dry_run(importlib.reload(layers).apply, struct(8, 8), plan=PLAN)
    assert list(codes(new).values()) == ["h = x @ x", "return h + 1"]
    assert list(codes(old).values()) == ["return x @ x"]


def test_functions_are_found_without_a_warning_or_a_change_of_the_filters(monkeypatch):
    text = (
        'class A:\n    @wraps\n    async def f(\nself):\n        s = """\\d\ndef no(): """\n'
        '# A comment.\n        def g(): return f"\\{s}"\n        return 1if s else g\nx = 1\n'
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        monkeypatch.setattr(warnings, "catch_warnings", None)
        names = [Code({"m.py": text}).function_name(f"m.py:{n}") for n in (2, 6, 8, 9, 10)]
        monkeypatch.undo()
    assert (names, caught) == (["", "A.f", "g", "A.f", ""], [])
