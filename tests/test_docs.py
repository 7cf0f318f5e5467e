import inspect
import json
import re
from pathlib import Path

import pytest

import jaxviz as jv
from jaxviz import limits
from tests import released

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(blocks(page, "python")), namespace)
    assert namespace["jv"] is jv


def test_the_documented_plan_file_loads(tmp_path):
    [text] = blocks(ROOT / "docs/files.md", "json")
    (tmp_path / "plan.json").write_text(text)
    jv.load(tmp_path / "plan.json").save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(text)


def test_the_documented_limits_are_the_real_ones():
    stated = re.findall(r"\| ([\d,]+) \|", (ROOT / "docs/files.md").read_text(encoding="utf-8"))
    assert stated == [f"{limit:,}" for name, limit in vars(limits).items() if name.isupper()]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_finding_code_is_documented_and_none_besides():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "jaxviz").rglob("*.py"))
    raised = set(re.findall(r"\b(?:Finding|Problem)\(\s*\"([a-z-]+)\"", source))
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)) == raised


API = (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_the_api_page_has_every_public_function_as_it_is_called():
    stated = dict(re.findall(r"^\| `(\w+)(\(.*?\))?` \|", API, re.MULTILINE))
    assert sorted(stated) == sorted(jv.__all__)
    for name in filter(stated.get, stated):
        real = inspect.signature(getattr(jv, name)).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in real])
        assert stated[name] == re.sub(r"<function (\w+) .*?>", r"jax.\1", str(bare))


@pytest.mark.slow
def test_the_api_page_lists_attributes_that_exist_and_all_that_were_released():
    releases = (ROOT / "tests/fixtures").glob("interface-*.json")
    pinned = [name for file in releases for name in json.loads(file.read_text())["names"]]
    for kind, result in released.results().items():
        for row in re.findall(rf"^\| `?{kind}(?:[`(][^|]*)? \| (.*)", API, re.MULTILINE):
            listed = set(re.findall(r"`(\w+)`", row))
            assert listed <= set(dir(result)), kind
            inherited = dir(jv.Report()) if row.startswith("Those of a report") else ()
            old = {name.partition(".")[2] for name in pinned if name.startswith(f"{kind}.")}
            assert old <= {*listed, *inherited, *dir(tuple)}, kind
