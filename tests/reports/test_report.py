import html
import json
import os
import re
import shutil
import subprocess
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.runs import run
from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.ragged import Ragged
from topk_train.reports.html import write_report
from topk_train.reports.html.chart import MOST_POINTS, line_chart, ticks
from topk_train.training.callbacks.sample import Sample
from topk_train.training.result import RunResult
from topk_train.training.wandb_charts import _prediction_rows

CONFIG = {"k": 2, "loss": {"name": "lk"}, "model": {"kind": "bag"}, "head": {"name": "dense"}}
METRICS = {"train/seconds": 1.0, "train/steps": 4, "train/best_step": 2, "val/top2_error": 0.5, "val/rows": 4}
MARKUP = "</td></table><script>document.title='ran'</script><img src=x> & \"é\""


def made_up(truth, rankings, *, labels=5, train=((0,), (0,), (1,)), names=None, **fields):
    def split(rows):
        return Split(Features(dense=np.zeros((len(rows), 2), np.float32)), Ragged.from_lists(rows))

    dataset = Dataset("dense", split(train), replace(split(truth), **fields), None, labels, 2, None, "", names)
    return RunResult(METRICS, [], {"val": Sample(np.arange(len(truth)), None, None, np.array(rankings))}), dataset


def page_of(folder, result, dataset, config=CONFIG, **options):
    write_report(folder / "report.html", result, dataset, config, **options)
    return (folder / "report.html").read_text(encoding="utf-8")


def rows_of(page, section):
    body = re.search(f'<section id="{section}">(.*?)</section>', page, re.S)[1]
    rows = (re.findall("<td>(.*?)</td>", row, re.S) for row in re.findall("<tr>(.*?)</tr>", body, re.S))
    return [[" ".join(html.unescape(re.sub("<.*?>", " ", cell)).split()) for cell in row] for row in rows if row]


def test_errors_buckets_and_mistakes_match_a_count_by_hand(tmp_path):
    page = page_of(tmp_path, *made_up([[0], [1, 2], [9], []], [[0, 1, 2], [0, 1, 2], [3, 0, 1], [0, 1, 2]]))
    assert rows_of(page, "k") == [["1", "75.0%", "75.0%"], ["2 (trained)", "50.0%", "62.5%"], ["3", "50.0%", "50.0%"]]
    assert rows_of(page, "labels") == [
        ["2-4", "1", "4", "100.0%"],
        ["1", "1", "3", "100.0%"],
        ["0", "1", "1", "0.0%"],
        ["not in the model", "1", "0", "0.0%"],
        ["2", "0", "1 of 1"],
    ]
    assert rows_of(page, "mistakes") == [["2", "0 0", "(a label unknown to the model)", "3 0"]]
    assert 'id="regions"' not in page


def test_a_label_is_shown_with_its_name(tmp_path):
    result, dataset = made_up([[2]], [[0, 1, 2]], labels=3, names=["gnd:0", "gnd:1", "gnd:2"])
    dataset = replace(dataset, label_texts=["Tea", "", "<Ink>"])
    page = page_of(tmp_path, result, dataset)
    assert rows_of(page, "mistakes") == [["0", "0 0", "<Ink> (gnd:2)", "Tea (gnd:0) gnd:1"]]
    assert rows_of(page, "labels")[-1] == ["<Ink> (gnd:2)", "0", "1 of 1"]
    result.samples["val"] = replace(result.samples["val"], scores=np.zeros((1, 3)))
    assert _prediction_rows(result, dataset, "val", 2)[0][1:3] == [["<Ink> (gnd:2)"], ["Tea (gnd:0)", "gnd:1"]]


def test_regions_and_regret_match_a_count_by_hand(tmp_path):
    # L4 is consistent where p[k] > 1 − σ_k: on the first row alone.
    p = Ragged.from_matrix(
        np.tile(np.arange(5), (2, 1)), np.array([[0.5, 0.4, 0.1, 0, 0], [0.3, 0.25, 0.2, 0.15, 0.1]])
    )
    rows = rows_of(page_of(tmp_path, *made_up([[0], [1]], [[0, 1, 2], [0, 4, 1]], p=p)), "regions")
    assert rows[2:] == [["L4", "50.0%", "0.0000", "0.1500"], ["Lk", "100.0%", "0.0750", "no rows"]]


def test_a_p_that_lists_fewer_than_k_labels_has_regions(tmp_path):
    p = Ragged.from_matrix(np.array([[3]]), np.ones((1, 1)))
    assert rows_of(page_of(tmp_path, *made_up([[3]], [[0, 1]], p=p)), "regions")[3][:3] == ["Lk", "100.0%", "1.0000"]


def marked_up_page(folder):
    result, dataset = made_up([[0]], [[1, 2]], names=[MARKUP[:50]] * 5, texts=[MARKUP + "\ud800" + "x" * 10**6])
    return page_of(folder, result, dataset, CONFIG | {"output_dir": MARKUP})


def test_users_text_stays_text_and_is_cut_short(tmp_path):
    page = marked_up_page(tmp_path / "<img src=y>")
    assert "<script" not in page and "<img" not in page
    assert rows_of(page, "mistakes")[0][1].startswith(MARKUP)
    assert len(page) < 20_000


def test_images_are_shown_as_they_were_before_a_frozen_encoder(tmp_path):
    result, dataset = made_up([[0]], [[0, 1]])
    as_read = replace(dataset.val, features=Features(dense=np.zeros((1, 300, 300, 3), np.uint8)))
    assert "data:image/png" not in page_of(tmp_path, result, dataset)
    assert "data:image/png" in page_of(tmp_path, result, dataset, as_read=as_read)


def test_memory_and_size_do_not_grow_with_ten_million_labels(tmp_path):
    generator, labels = np.random.default_rng(0), 10_000_000
    truth, rankings = generator.integers(labels, size=(2000, 1)), generator.integers(labels, size=(2000, 10))
    result, dataset = made_up(truth.tolist(), rankings, labels=labels)
    assert len(dataset.label_counts) == labels  # Training has counted them already.
    tracemalloc.start()
    page = page_of(tmp_path, result, dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < labels / 2 and len(page) < 50_000


@pytest.mark.parametrize("low, high", [(0, 0), (5, 5), (-3, -1), (0.7, 0.7001), (0, 1e-9), (1, 1e30), (0.1, 0.3)])
def test_ticks_cover_the_range(low, high):
    axis = ticks(low, high)
    assert 2 <= len(axis) <= 9 and axis[0] <= low + 1e-12 and high <= axis[-1] * (1 + 1e-9 * np.sign(high))


def test_a_chart_is_bounded_and_skips_what_is_not_finite():
    points = [(step, np.nan if step == 5 else 1 / (step + 1)) for step in range(5000)]
    drawn = line_chart("t", "x", {"a": points}).find(".//polyline").get("points")
    assert len(drawn.split()) == MOST_POINTS and "nan" not in drawn
    assert line_chart("t", "x", {"a": [(0, np.inf)]}) is None


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sizes = ["data.train_rows=2000", "data.val_rows=200", "data.test_rows=300", "trainer.max_epochs=3"]
    run(folder, "experiment=lk_dirichlet", *sizes, save_model=True)
    return folder


def test_a_run_writes_every_section_and_agrees_with_its_metrics(finished_run):
    page = (finished_run / "report.html").read_text(encoding="utf-8")
    metrics = json.loads((finished_run / "metrics.json").read_text())
    sections = ["curves", "k", "labels", "regions", "support", "index", "predictions", "mistakes"]
    assert re.findall('<section id="(.*?)"', page) == sections
    assert ["3 (trained)", f"{metrics['test/top3_error']:.1%}"] in rows_of(page, "k")
    regions = rows_of(page, "regions")
    assert [row[1] for row in regions] == ["0.0%", "0.0%", "0.0%", "100.0%"]
    assert float(regions[3][2]) == pytest.approx(metrics["test/regret"], abs=1e-4)
    assert re.findall('(?:src|href)="(?!data:)', page) == []


def chromium(page, profile, *options):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={profile}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [program, *flags, *options, page.as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout


def test_chromium_draws_the_curves(finished_run, tmp_path):
    picture = tmp_path / "page.png"
    chromium(finished_run / "report.html", tmp_path / "profile", f"--screenshot={picture}", "--window-size=1200,600")
    pixels = np.array(Image.open(picture).convert("RGB"))
    assert (pixels == (0x00, 0x72, 0xB2)).all(axis=2).sum() > 50


def test_chromium_shows_markup_as_text(tmp_path):
    marked_up_page(tmp_path)
    document = chromium(tmp_path / "report.html", tmp_path / "profile", "--dump-dom")
    assert "&lt;script&gt;" in document and "<script" not in document and "<img" not in document
