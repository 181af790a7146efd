import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from fxfuse.cli import main
from fxfuse.passes import pipeline
from tests.passes.harness import rewritten_like_eager

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page, folder):
    """As one script, since a later example may use an earlier one's names."""
    script = folder / "example.py"
    script.write_text("\n".join(examples(page)))
    return runpy.run_path(str(script), run_name=folder.name)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert any(not name.startswith("__") for name in run_examples(page, tmp_path))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_manuals_own_rule_works(tmp_path, monkeypatch):
    rule = run_examples(ROOT / "docs" / "architecture.md", tmp_path)["sum_before_copy"]
    monkeypatch.setitem(pipeline.PASSES, "contraction", pipeline.Pass("contraction", rule))
    rewritten = rewritten_like_eager(lambda x: x.exp().T.contiguous().sum(1), torch.randn(5, 6))
    assert rewritten.kinds == ["contraction"]
    assert ".permute([1, 0])" in rewritten.graphs[0].code


def test_the_walk_through_shows_what_dump_prints(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["dump", f"{ROOT}/examples/local_attention.py:build", "--target", "cpu", "--lifted"]) == 0
    printed, page = capsys.readouterr().out, (ROOT / "docs" / "architecture.md").read_text()
    listings = re.findall(r"^```text\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert listings and [x for x in "".join(listings).splitlines() if x not in printed] == []
