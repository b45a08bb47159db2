"""Whole runs in one process."""

import json
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from tests.runs import TINY, configure, run
from topk_train import Predictor
from topk_train.cli.main import CONF
from topk_train.cli.settings import typed_config
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.errors import DivergenceError, UserError
from topk_train.training.presets import flatten

LOSSES = sorted(path.stem for path in (CONF / "loss").glob("*.yaml"))


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"text": text, "labels": labels}) + "\n" for text, labels in rows))
    return ["data=files", f"data.train={path}"]


def word_rows(labels, copies=8):
    return [(f"about {label} number{copy}", [label]) for label in labels for copy in range(copies)]


@pytest.mark.parametrize("loss", LOSSES)
def test_changing_the_loss_alone_gives_a_run_that_learns(loss, tmp_path):
    metrics = run(tmp_path, *TINY, f"loss={loss}", "data.train_rows=4000", "trainer.max_epochs=3").metrics
    # Guessing finds 2.5% of the labels, and guessing within the right topic 31%.
    assert metrics["test/r@5"] > 0.33 and metrics["test/regret"] < 0.55 and metrics["test/surrogate_regret"] > 0


def test_the_folder_keeps_the_contract_and_the_model_gives_its_figures(tmp_path):
    result = run(tmp_path, *TINY, "head=shortlist", "callbacks.retrieval.every_validation=true", save_model=True)
    names = {"config.yaml", "metrics.json", "metrics.csv", "checkpoints", "model", "report.html"}
    assert names <= {path.name for path in tmp_path.iterdir()}
    undecided = [key for key, value in flatten(OmegaConf.load(tmp_path / "config.yaml")) if value == "auto"]
    assert undecided == ["table_bits"]  # It is chosen for each table.
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    keys = ["top5_error", "p@1", "p@5", "r@5", "ndcg@5", "psp@5", "regret", "faiss_recall", "rows"]
    assert {"train/seconds", *(f"{stage}/{key}" for stage in ("val", "test") for key in keys)} <= set(metrics)
    assert {"train/support", "shortlist/support_found", "val/faiss_recall"} <= set().union(*result.history)

    test = load_synthetic(200, 1000, 101, 103, 16).test
    answers = Predictor.load(tmp_path / "model").predict(test.features.dense.tolist(), k=5)
    shown = np.array([[int(label) for label in answer.labels] for answer in answers])
    ids, p = test.p.padded()
    regret = np.sort(p)[:, -5:].sum() - (p * (ids[:, :, None] == shown[:, None]).any(axis=2)).sum()
    assert metrics["test/regret"] == pytest.approx(regret / 103, abs=1e-5)
    assert metrics["test/r@5"] == pytest.approx((shown == test.labels.ids[:, None]).sum() / 103)


def test_a_seed_reproduces_a_run(tmp_path):
    runs = [
        run(tmp_path / str(place), *TINY, "model.dropout=0.3", f"seed={seed}") for place, seed in enumerate((0, 0, 1))
    ]
    first, again, other = (result.samples["test"].scores for result in runs)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_the_best_checkpoint_is_tested_and_a_stall_stops_the_run(tmp_path):
    unsteady = ["optim.schedule=constant", "optim.tables.lr=3", "trainer.check_val_every_n_epoch=0.5"]
    result = run(tmp_path, *TINY, *unsteady, "trainer.max_epochs=50", "checkpoint.patience=2")
    regrets = [entry["val/regret"] for entry in result.history if "val/regret" in entry]
    assert len(regrets) < 100 and regrets[-3] == min(regrets) < regrets[-1]
    assert result.metrics["val/regret"] == pytest.approx(min(regrets))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_learns_like_float32(precision, tmp_path):
    exact = run(tmp_path / "exact", *TINY).metrics["test/regret"]
    mixed = run(tmp_path / "mixed", *TINY, f"trainer.precision={precision}").metrics["test/regret"]
    assert mixed != exact and mixed == pytest.approx(exact, abs=0.05)


def test_the_torch_twins_train_like_the_kernels(tmp_path):
    from topk_train.kernels.runtime import torch_twins

    options = [*TINY, "head=shortlist", "trainer.precision=64", "model=linear", "trainer.max_steps=10"]
    with torch_twins():
        twin = run(tmp_path / "twin", *options).samples["test"].scores
    np.testing.assert_allclose(twin, run(tmp_path / "compiled", *options).samples["test"].scores, atol=1e-8)


@pytest.mark.parametrize("head", ["dense", "shortlist"])
def test_divergence_names_the_step(head, tmp_path):
    (tmp_path / "huge.txt").write_text("8 2 7\n" + "".join(f"{row % 7} 0:1e30\n" for row in range(8)))
    data = ["data=files", f"data.train={tmp_path / 'huge.txt'}", "data.normalize=false", "data.idf=false"]
    with pytest.raises(DivergenceError, match=r"not finite at step \d"):
        run(tmp_path / "run", *data, "optim.tables.lr=1e30", f"head={head}", save_model=True)
    assert not (tmp_path / "run" / "model").exists()


@pytest.mark.parametrize("head", ["auto", "fused", "shortlist"])
def test_few_labels_with_empty_and_unlabelled_rows(head, tmp_path):
    # The empty row gets the commonest label, which is a.
    rows = [*word_rows("abcdefghijklaa"), ("", ["a"]), ("nothing", [])]
    metrics = run(tmp_path / "run", *write_rows(tmp_path / "rows.jsonl", rows), f"head={head}", "k=3").metrics
    assert metrics["val/r@3"] == 1


def test_init_from_keeps_old_labels_and_adds_new_ones(tmp_path):
    old, new = [f"old{i}" for i in range(8)], [f"new{i}" for i in range(3)]
    run(tmp_path / "first", *write_rows(tmp_path / "old.jsonl", word_rows(old)), save_model=True)
    data = write_rows(tmp_path / "new.jsonl", word_rows([*new, old[0]]))
    run(tmp_path / "second", *data, f"init_from={tmp_path}/first/model", "trainer.max_epochs=3", save_model=True)
    answers = Predictor.load(tmp_path / "second" / "model").predict(old + new, k=1)
    assert [answer.labels[0] for answer in answers] == old + new


def test_weights_for_rare_labels_trade_precision_for_psp(tmp_path):
    rows = [("same", [f"common{i % 2}"]) for i in range(240)] + [("same", [f"rare{i % 8}"]) for i in range(160)]
    data = [*write_rows(tmp_path / "rows.jsonl", rows), f"data.test={tmp_path / 'rows.jsonl'}", "k=1", "loss=lk_sparse"]
    data += ["trainer.check_val_every_n_epoch=100", "model.dim=16"]
    plain, weighted = (run(tmp_path / str(power), *data, f"rare_label_power={power}").metrics for power in (0, 6))
    assert (plain["test/p@1"], weighted["test/p@1"]) == pytest.approx((0.3, 0.05), abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["k=200"], "less than the number of labels"),
        (["k=0"], "k must be a whole number"),
        (["data.batch_size=1.5"], "data.batch_size must be a whole number"),
        (["optim.tables.lr=fast"], "optim.tables.lr must be a number"),
        (["+trainer.epochs=3"], "no option trainer.epochs"),
        (["+data.rows=3"], "no option data.rows"),
        (["+epochs=3"], "no option epochs"),
        (["loss=cross_entropy", "head=shortlist"], "needs a sparse loss"),
        (["model=bag"], "this data is dense"),
        (["model.dim=8"], "no option model.dim"),
        (["checkpoint.monitor=val/luck"], "is not measured"),
    ],
)
def test_mistakes_get_a_message(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(tmp_path, *TINY, *overrides)


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONF / "experiment").glob("*.yaml")))
@pytest.mark.parametrize("loss", ["lk_sparse", "cross_entropy"])
def test_every_experiment_composes_with_other_losses(experiment, loss):
    assert typed_config(configure(f"experiment={experiment}", f"loss={loss}")).loss.name == loss


def test_the_wordnet_experiment_keeps_its_text_options_to_its_own_data():
    assert typed_config(configure("experiment=lk_wordnet")).data.options["word_pieces"] is False
    assert "word_pieces" not in typed_config(configure("experiment=lk_wordnet", "data=synthetic")).data.options


def test_per_loss_settings_yield_to_the_command_line():
    overrides = ["loss=l4", "+per_loss.l4={k:2,seed:7}", "+per_loss.lk={k:9}", "seed=3"]
    config = typed_config(configure(*overrides), overrides)
    assert (config.k, config.seed) == (2, 3)


def test_lk_has_a_fraction_of_the_regret_of_an_inconsistent_hinge(tmp_path):
    small = ["experiment=lk_dirichlet", "data.train_rows=60000", "data.val_rows=1000", "data.test_rows=3000"]
    small += ["trainer.max_epochs=3", "trainer.check_val_every_n_epoch=3"]
    lk, l2 = (run(tmp_path / loss, *small, f"loss={loss}").metrics["test/regret"] for loss in ("lk", "l2"))
    assert lk < l2 / 3


def test_defaults_reach_the_tree_methods_on_bibtex(real_data: Path, tmp_path):
    files = [f"data.{part}={real_data}/bibtex/{part}.xmc.txt.gz" for part in ("train", "test")]
    assert run(tmp_path, "data=files", *files).metrics["test/r@5"] > 0.62
