import re
from pathlib import Path

import pytest

import jslt
from jslt.cli import commands
from jslt.cli.config import read_sweep

ROOT = Path(__file__).parent.parent
FIRST = ("README.md",)
EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page not in FIRST)) for page in EXAMPLES],
)
def test_the_manuals_examples_run_and_are_reliable(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    if "import torch" in "".join(EXAMPLES[page]):
        pytest.importorskip("transformers")
    exec("\n".join(EXAMPLES[page]), names)
    assert "estimate" not in names or names["estimate"].reliable


def test_the_api_page_lists_the_public_names():
    table = re.findall(r"^\|.*", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", "".join(table))) == sorted(jslt.__all__)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(
            r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles
                ]
                assert anchor in slugs, (page, name, anchor)


def test_pages_that_the_source_names_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("jslt/**/*.py"))
    assert not {
        name for name in re.findall(r"docs/\S+?\.md", sources) if not (ROOT / name).exists()
    }


def test_the_manuals_sweep_file_is_valid(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text("utf-8"), re.S)
    (tmp_path / "a.toml").write_text(text.replace("models.py:problem", "tanh"), encoding="utf-8")
    assert len(commands.plan_of(read_sweep(tmp_path / "a.toml")).cells()) == 18
