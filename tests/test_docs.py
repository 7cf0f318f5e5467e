import json
import re
from pathlib import Path

import pytest

import jaxviz as jv
from jaxviz import _limits

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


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
    assert stated == [f"{limit:,}" for name, limit in vars(_limits).items() if name.isupper()]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_finding_code_is_documented_and_none_besides():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "jaxviz").rglob("*.py"))
    raised = set(re.findall(r"\b(?:Finding|Problem)\(\s*\"([a-z-]+)\"", source))
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)) == raised
