"""The study, its ledger and its figures, with made-up runs in place of training."""

import json
import math

import pytest
from scipy import stats

from topk_train.errors import UserError
from topk_train.reports.comparison.ledger import Ledger, Record
from topk_train.reports.comparison.plot import write_plot
from topk_train.reports.comparison.results import Comparison, write_csv
from topk_train.reports.comparison.space import Axis
from topk_train.reports.comparison.study import Study

BEST_RATES = {"a": 4.0, "b": 0.5}
TEST_ERRORS = {"a": [0.30, 0.35, 0.43, 0.4], "b": [0.2, 0.26, 0.31, 0.3]}


class Trainer:
    def __init__(self, stop_at=None, diverges=lambda job: False):
        self.jobs, self.stop_at, self.diverges, self.most_kept = [], stop_at, diverges, 0

    def __call__(self, job):
        if len(self.jobs) == self.stop_at:
            raise KeyboardInterrupt
        self.jobs.append(job)
        (checkpoint := job.folder / "checkpoints" / "step-000000001").mkdir(parents=True)
        (checkpoint / "shared.safetensors").touch()
        self.most_kept = max(self.most_kept, len(list(job.folder.parent.glob("*/checkpoints/*"))))
        rate = job.settings.get("lr", 1.0)
        metrics = {"val/error": abs(math.log(rate / BEST_RATES[job.loss])), "train/step_seconds": 2.0}
        if job.sees_test:
            metrics["test/error"] = TEST_ERRORS[job.loss][job.seed_offset]
        return Record(job.seed_offset, "val/error", {"lr": rate}, {} if self.diverges(job) else metrics)


def study(folder, trainer, losses="ab", trials=5, seeds=3, setup=None):
    folder.mkdir(exist_ok=True)
    ledger = Ledger(folder, {"data": "d"}, {loss: setup or {"k": 5} for loss in losses})
    results = Study(ledger, trainer, lambda metric: True, [Axis("rate", ("lr",), 2.0)]).run(losses, trials, seeds)
    return Comparison(results, losses[-1], has_test=True)


def test_each_loss_gets_the_same_trials_and_only_its_best_is_tested(tmp_path):
    study(tmp_path, trainer := Trainer())
    for loss, rate in BEST_RATES.items():
        jobs = [job for job in trainer.jobs if job.loss == loss]
        assert [(job.sees_test, job.seed_offset) for job in jobs] == [(False, 0)] * 5 + [
            (True, 0),
            (True, 1),
            (True, 2),
        ]
        assert [job.settings for job in jobs[5:]] == [{"lr": rate}] * 3
        assert [job.finished_in for job in jobs[5:]] == [tmp_path / loss / "trial-3", None, None]
    assert trainer.most_kept == 2 and not list(tmp_path.rglob("step-*"))


def test_intervals_match_scipy(tmp_path):
    row = study(tmp_path, Trainer()).summary()[0]
    a, b = TEST_ERRORS["a"][:3], TEST_ERRORS["b"][:3]
    assert (row["mean_low"], row["mean_high"]) == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(stats.ttest_rel(a, b).confidence_interval())


@pytest.mark.parametrize("stop_at", range(16))
def test_it_resumes_after_any_run_and_repeats_none(tmp_path, stop_at):
    expected = study(tmp_path / "whole", whole := Trainer())
    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "broken", Trainer(stop_at))
    assert study(tmp_path / "broken", rest := Trainer()) == expected
    assert [job.finished_in is None for job in rest.jobs] == [job.finished_in is None for job in whole.jobs[stop_at:]]


def test_a_grown_comparison_equals_a_fresh_one(tmp_path):
    study(tmp_path / "grown", Trainer(), losses="a", trials=2, seeds=1)
    assert study(tmp_path / "grown", Trainer(), seeds=4) == study(tmp_path / "fresh", Trainer(), seeds=4)


def test_a_winner_whose_checkpoint_is_gone_is_trained_again(tmp_path):
    study(tmp_path, Trainer(), losses="a", seeds=1)
    study(tmp_path, again := Trainer(), losses="a", trials=2, seeds=1)
    assert [(job.settings, job.finished_in) for job in again.jobs] == [({"lr": 2.0}, None)]


def test_a_changed_setup_is_refused_even_for_a_loss_that_was_left_out_meanwhile(tmp_path):
    study(tmp_path, Trainer())
    study(tmp_path, Trainer(), losses="b")
    saved = (tmp_path / "comparison.json").read_text()
    with pytest.raises(UserError, match="k was 5 and is now 3"):
        study(tmp_path, Trainer(), losses="a", setup={"k": 3})
    assert (tmp_path / "comparison.json").read_text() == saved


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("comparison.json", "{", "cannot read"),
        ("comparison.json", "[]", "cannot read"),
        ("comparison.json", json.dumps({"format_version": 2}), "format 2"),
        ("results.csv", "mine", "holds files but no comparison"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        study(tmp_path, Trainer())
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_divergence_is_reported_and_never_averaged(tmp_path):
    comparison = study(tmp_path, Trainer(diverges=lambda job: job.loss == "b" or job.seed_offset > 0))
    a, b = comparison.summary()
    assert (a["mean"], a["mean_low"], a["difference"], a["seeds"], a["diverged_seeds"]) == (0.3, None, None, 1, 2)
    assert (b["mean"], b["trials"]) == (None, 5)
    assert "b: every trial diverged" in comparison.text() and "2 of its seeds diverged" in comparison.text()
    write_plot(tmp_path / "results.png", comparison, is_lower_better=True)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_best_setting_at_the_edge_is_flagged(tmp_path):
    assert "Not tried on both sides: rate" in study(tmp_path, Trainer(), trials=3).text()
    assert "Not tried" not in study(tmp_path, Trainer(), trials=5).text()


def test_csv_cells_are_never_formulas(tmp_path):
    write_csv(tmp_path / "a.csv", [{"loss": "-a"}, {"mean": -0.5}])
    assert (tmp_path / "a.csv").read_text().split() == ["loss,mean", "'-a,", ",-0.5"]
