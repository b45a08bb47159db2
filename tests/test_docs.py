"""The docs agree with the repository: links resolve, examples run, and the generated page is current."""

import re
import runpy
import shutil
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


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs a page's one Python example that has the given word, in an empty folder, and returns its variables."""
    shutil.copytree(ROOT / "data" / "samples", tmp_path / "data" / "samples")
    monkeypatch.chdir(tmp_path)

    def run(page, word):
        blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
        (code,) = (block for block in blocks if word in block)
        names = {}
        exec(code, names)
        return names

    return run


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


def test_the_readme_example_learns_and_saves_a_model_that_the_manual_loads(run_example, tmp_path):
    run_example("README.md", "TopKClassifier")
    (tmp_path / "RUN").mkdir()
    (tmp_path / "outputs" / "shop").rename(tmp_path / "RUN" / "model")
    assert run_example("docs/using-a-model.md", "Predictor")["found"].labels[0] == "drinks"


def test_the_example_with_a_frame_runs(run_example):
    names = run_example("docs/start.md", "TopKClassifier")
    assert names["model"].score(names["X"], names["y"]) > 0.5


def test_the_example_of_fit_runs(run_example):
    assert run_example("docs/training.md", "TrainConfig")["model"].metrics["val/r@1"] == 1


def test_the_example_of_the_head_runs(run_example):
    assert run_example("docs/training.md", "LabelHead")["body"].weight.grad.any()


def test_the_example_of_the_loss_runs(run_example):
    names = run_example("docs/start.md", "lk_loss")
    assert names["weight"].grad.is_sparse and names["ids"].shape == (32, 5)
