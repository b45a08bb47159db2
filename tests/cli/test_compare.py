import csv
import json
import os
import signal
import sys

import pytest
from hydra import compose, initialize_config_dir

from tests.runs import run
from topk_train.cli.compare import compare
from topk_train.cli.compare_plan import make_plan
from topk_train.cli.main import CONF, main
from topk_train.errors import UserError
from topk_train.training import first_stage
from topk_train.training.callbacks.cpu_time import CpuTimeCallback

SMALL = ["experiment=lk_dirichlet", "data.outside=[]", "data.train_rows=2000", "data.val_rows=200"]
SMALL += ["data.test_rows=200", "trainer.max_epochs=2"]


def call(function, *overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return function(compose("compare", list(overrides)), overrides)


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def trained(monkeypatch):
    """For each run: whether it was given test rows, and whether it began from a checkpoint."""
    calls, train_and_test = [], first_stage.train_and_test

    def spy(module, dataset, *arguments, **options):
        calls.append((dataset.test is not None, options["resume_from"] is not None))
        return train_and_test(module, dataset, *arguments, **options)

    monkeypatch.setattr(first_stage, "train_and_test", spy)
    return calls


def test_the_command_tunes_without_test_rows_and_its_settings_reproduce(tmp_path, monkeypatch, capsys, trained):
    arguments = ["compare", *SMALL, "losses=[l4,cross_entropy]", "trials=2", "seeds=2", "seed=7"]
    monkeypatch.setattr(sys, "argv", ["topk_train", *arguments])
    monkeypatch.setattr("topk_train.cli.main.log_to_stderr", lambda: None)
    monkeypatch.chdir(tmp_path)
    main()
    trial, reused, fresh = (False, False), (True, True), (True, False)
    assert trained == [trial, trial, trial, reused, fresh, trial, reused, fresh]
    (folder,) = (tmp_path / "outputs").iterdir()
    assert (folder / "results.txt").read_text() in capsys.readouterr().out
    assert (folder / "results.png").is_file() and not list(folder.rglob("*.safetensors"))

    summary, runs = read(folder / "results.csv"), read(folder / "runs.csv")
    assert [(row["loss"], row["metric"]) for row in summary] == [
        ("l4", "test/regret"),
        ("cross_entropy", "test/regret"),
    ]
    assert all(float(row["train/cpu_seconds"]) > 0 for row in runs)
    best = min(runs[:2], key=lambda row: float(row["val/regret"]))
    assert summary[0]["settings"] == best["settings"]
    for repeat, seed in zip(runs[2:4], (7, 8), strict=True):
        plain = run(tmp_path / str(seed), *SMALL, "loss=l4", f"seed={seed}", *best["settings"].split())
        assert float(repeat["test/regret"]) == plain.metrics["test/regret"]

    trained.clear()
    monkeypatch.setattr(sys, "argv", ["topk_train", *arguments])
    main()
    assert trained == [] and list((tmp_path / "outputs").iterdir()) == [folder]


def test_a_signal_inside_a_trial_loses_nothing(tmp_path, monkeypatch, trained):
    options = [*SMALL, "losses=[lk]", "trials=1", "seeds=1"]
    whole, _ = call(compare, *options, f"output_dir='{tmp_path}/whole'")
    options.append(f"output_dir='{tmp_path}/broken'")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(CpuTimeCallback, "on_train_batch_end", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        call(compare, *options)
    trained.clear()
    broken, _ = call(compare, *options)
    assert trained == [(False, True), (True, True)]
    assert read(broken / "results.csv")[0]["mean"] == read(whole / "results.csv")[0]["mean"]
    with pytest.raises(UserError, match="model.width was 64 and is now 8"):
        call(compare, *options, "model.width=8")


def test_files_without_a_test_split_and_with_a_changed_one(tmp_path):
    train, test = tmp_path / "train.txt", tmp_path / "test.txt"
    train.write_text("".join(f"__label__l{row % 4} word{row % 4} other{row}\n" for row in range(100)))
    options = [
        "data=files",
        f"data.train='{train}'",
        "k=2",
        "trainer.max_epochs=1",
        "losses=[lk]",
        "trials=1",
        "seeds=1",
    ]
    folder, table = call(compare, *options, f"output_dir='{tmp_path}/a'")
    assert read(folder / "results.csv")[0]["metric"] == "val/r@2" and "There is no test split" in table

    options += [f"data.test='{test}'", f"output_dir='{tmp_path}/b'"]
    test.write_text("__label__l0 word0\n")
    assert read(call(compare, *options)[0] / "results.csv")[0]["metric"] == "test/r@2"
    test.write_text("__label__l1 word0 word1\n")
    with pytest.raises(UserError, match="the data has changed"):
        call(compare, *options)


def test_a_diverging_trial_is_recorded_and_the_search_retreats(tmp_path):
    start = ["optim.tables.name=sgd", "+per_loss.lk.optim.tables.lr=1e60", "search.rate.factor=1e30"]
    options = [*SMALL, *start, "optim.dense.lr=0.001", "losses=[lk]", "trials=2", "seeds=1"]
    folder, _ = call(compare, *options, f"output_dir='{tmp_path}'")
    assert [row["diverged"] for row in read(folder / "runs.csv")] == ["True", "False", "False"]
    values = [record["values"] for record in json.loads((folder / "comparison.json").read_text())["runs"].values()]
    assert [(item["optim.tables.lr"], item["optim.dense.lr"]) for item in values[:2]] == [(1e60, 0.001), (1.0, 0.001)]


def test_a_loss_option_goes_to_the_losses_that_have_it():
    plan = call(make_plan, "losses=[lk_smooth,l4]", "loss.smoothing=0.7", "search.scale=null")
    assert plan.configs["lk_smooth"].loss.smoothing == 0.7 and "smoothing" not in plan.configs["l4"].loss
    assert "loss.smoothing" in plan.held and plan.baseline == "lk_smooth"
    assert [axis.name for axis in plan.axes] == ["rate", "smoothing"]


@pytest.mark.parametrize(
    "override, message",
    [
        ("losses=lk", "must be a list"),
        ("losses=[]", "must be a list"),
        ("losses=[lk,lk]", "different names"),
        ("losses=[../data/files]", "different names"),
        ("loss=l4", "in place of loss="),
        ("loss.smoothing=0.5", "none of the losses"),
        ("trials=0", "trials must be"),
        ("seeds=[0,1]", "seeds must be"),
        ("baseline=l2", "baseline must be one of"),
        ("search.rate.factor=1", "above 1"),
        ("search.rate.keys=[optim.lr]", "optim.lr, which is not an option"),
        ("search.rate.keys=[head.init_norm]", "twice"),
        ("trainer.devices=2", "one device"),
        ("resume=somewhere", "resumes by itself"),
        ("trainer.max_epochs=-1", "max_epochs must be"),
    ],
)
def test_mistakes_are_refused_before_data_is_read(override, message):
    with pytest.raises(UserError, match=message):
        call(make_plan, override)
