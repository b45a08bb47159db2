"""The docs agree with the repository: links resolve, examples run, and the generated page is current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def python_examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_seen(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[good](#a-b-c) [good](page.md) [bad](#d) [bad](gone.md)")
    assert broken_links(page) == ["#d", "gone.md"]


def test_pages_named_in_code_and_configs_exist():
    files = [ROOT / "docker-compose.yml", *(ROOT / "conf").rglob("*.yaml")]
    files += [path for folder in ("topk_train", "scripts") for path in (ROOT / folder).rglob("*.py")]
    named = {(page, file.name) for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [pair for pair in named if not (ROOT / pair[0]).exists()] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_api_reference.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()
    assert is_current, "run python scripts/write_api_reference.py"


def test_the_example_of_the_loss_runs():
    names = {}
    exec(python_examples("docs/start.md")[-1], names)
    assert names["weight"].grad.is_sparse and names["ids"].shape == (32, 5)
