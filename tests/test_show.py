"""`jaxviz show`."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxviz as jv
from jaxviz.cli import main
from tests.helpers import output_of, put, python
from tests.steps.scripts import SAVED_RUN, edited

SNAPSHOT, PLAN = (SAVED_RUN.with_name(f"jaxviz-{x}-v1.json") for x in ("placement", "plan"))
TESTS = Path(__file__).parent
ATTACK = "</script><img src=x onerror=alert(1)>\x1b]0;title\x07"


@pytest.fixture
def show(capsys):
    def show(*arguments):
        main(["show", *map(str, arguments)])
        return capsys.readouterr().out

    return show


@pytest.fixture
def hostile_run(tmp_path):
    run = jv.load(SAVED_RUN)
    sources = {"/team/model.py": edited("x @ w", f"x @ w  # {ATTACK}")}
    peak = tuple(replace(buffer, scope=buffer.scope and ATTACK) for buffer in run.peak)
    replace(run, sources=sources, peak=peak, note=ATTACK).save(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_a_saved_run_prints_its_totals_its_peak_and_its_source(show):
    text = show(SAVED_RUN)
    assert str(jv.load(SAVED_RUN)) in text
    assert "model.py:13  h = jnp.tanh(h)" in text
    assert "f32[1024,256] P('data', 'model')" in text


def test_a_snapshot_prints_its_leaves_and_their_faults(show, tmp_path):
    stray = jax.device_put(np.ones(4), jax.devices()[1])
    jv.inspect({"a": put((8,), "data"), "b": put((8,)), "c\x1b[2J": stray}).save(tmp_path / "saved")
    text = show(tmp_path / "saved")
    assert "mixed-devices" in text
    assert "\x1b" not in text
    assert str(jv.load(PLAN)) in show(PLAN)


def test_a_checkpoint_prints_as_a_file_or_a_folder(show, tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    save_file({"head.weight": np.zeros((8, 4), "float16")}, tmp_path / "model.safetensors")
    assert "head.weight  1 × f16[8,4]" in show(tmp_path) == show(tmp_path / "model.safetensors")


@pytest.mark.slow
def test_a_dump_prints_as_a_run(show, tmp_path):
    def total(x):
        return (x * x).sum()

    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    jax.jit(total).lower(put((8, 4), "data")).compile(options)
    text = show(tmp_path, "--hardware", "tpu-v5e", "--module", "total", "--sources", TESTS)
    assert "return (x * x)" not in show(tmp_path)
    assert "--sources" in show(tmp_path)
    assert "TPU v5e" in text
    assert "return (x * x).sum()\n" in text
    assert "P('data', None); " in text
    assert "all-reduce over data 4 B" in text
    [finished] = tmp_path.glob("*after_optimizations.txt")
    with pytest.raises(SystemExit, match="Give its folder"):
        show(finished)
    finished.write_text(finished.read_text()[:200])
    with pytest.raises(SystemExit, match="cut short"):
        show(tmp_path)


def test_a_terminal_gets_no_control_character(show, hostile_run):
    text = show(hostile_run)
    assert "\\x1b]0;title\\x07" in text
    assert "".join(text.split()).isprintable()


@pytest.mark.slow
def test_it_starts_no_backend_and_prints_to_a_terminal_without_unicode():
    code = "import sys; from jaxviz.cli import main; main(['show', sys.argv[1]])"
    text = output_of(python(code, SAVED_RUN, PYTHONIOENCODING="ascii", JAX_PLATFORMS="none"))
    assert "jnp.tanh(h)" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent/run"], "does not exist"),
        (["."], "holds no checkpoint"),
        (["cut.json"], "cut.json.*cut short"),
        (["run.json", "--html", "run.json"], "would overwrite"),
        (["run.json", "--html", "cut.json"], "would overwrite cut.json"),
        (["run.json", "--html", "mine.html"], "would overwrite mine.html"),
        (["run.json", "--sources", "."], "dump"),
        (["run.json", "--html", "absent/page.html"], "does not exist"),
        (["run.json", "--hardware", "h100"], "dump"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(show, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {"run.json": SAVED_RUN.read_text(), "cut.json": SAVED_RUN.read_text()[:500]}
    contents["mine.html"] = "<!DOCTYPE html>\n<html></html>"
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=cause):
        show(*arguments)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == contents


@pytest.mark.slow
@pytest.mark.parametrize("path", [SNAPSHOT, PLAN])
def test_every_kind_has_a_page(show, path, tmp_path):
    show(path, "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8").count('class="plotly-graph-div"') == 1


@pytest.mark.slow
def test_a_page_replaces_an_earlier_one_and_holds_only_the_steps_lines(show, tmp_path):
    old = SAVED_RUN.read_text().replace("named_scope", "SECRET")
    (tmp_path / "run.json").write_text(old)
    for path in (PLAN, tmp_path / "run.json"):
        show(path, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "jnp.tanh(h)" in page
    assert not re.search(r"SECRET|(/|u002f)team", page)


@pytest.mark.lab
def test_the_page_draws_offline_and_runs_none_of_the_source(show, hostile_run, lab, tmp_path):
    show(hostile_run, "--html", tmp_path / "page.html")
    with lab.browser.new_context(offline=True) as context:
        page, requests, complaints = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda what: complaints.append(what))
        page.goto((tmp_path / "page.html").as_uri(), timeout=90_000)
        page.locator(".gtitle").nth(5).wait_for()
        row = page.locator("details").filter(has_text="x @ w  # </script><img")
        assert not row.locator(".jv-details").is_visible()
        row.locator("summary").click()
        assert "dot_general" in row.locator(".jv-details").inner_text()
        assert page.locator("img").count() == 0
        assert (requests, complaints) == ([page.url], [])
