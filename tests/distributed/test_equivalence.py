"""Several ranks end where one process does."""

import json

import numpy as np
import pytest
import torch

from tests.distributed.jobs import (
    EXACT,
    SHORT,
    assert_same_tensors,
    config_for,
    dense_rows,
    joined,
    placed,
    train,
    untimed,
)
from tests.training.test_label_head import trained_on_share
from topk_train import TrainConfig, fit
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.inference.saved_model import load_model
from topk_train.training.checkpoint import VECTORS

LOSSES = ["lk", "lk_smooth", "lk_sparse", "lk_ranked", "l2", "l3", "l4", "cross_entropy", "bce"]
EVERY_LAYOUT = [(2, "ddp"), (3, "ddp"), (2, "sharded"), (3, "sharded")]
BOTH = [(2, "ddp"), (3, "sharded")]


@pytest.fixture
def compare(workers, tmp_path):
    def check(config, layouts, save_model=False):
        alone = train(placed(config, tmp_path / "alone"), save_model)
        assert np.abs(alone.tensors[VECTORS] - alone.start[VECTORS]).max() > 1e-3, "nothing was learnt"
        for size, strategy in layouts:
            ranks = workers.run(size, train, placed(config, tmp_path / f"{strategy}{size}", size, strategy), save_model)
            assert_same_tensors(ranks, alone.tensors, 1e-9)
            assert sum(len(rank.labels) for rank in ranks) == len(alone.labels) * (size if strategy == "ddp" else 1)
            for rank in ranks[:1] if save_model else ranks:
                assert untimed(rank.metrics) == pytest.approx(untimed(alone.metrics), abs=1e-9)
            for entry, expected in zip(ranks[0].history, alone.history, strict=True):
                assert untimed(entry) == pytest.approx(untimed(expected), abs=1e-9)
        return alone, ranks

    return check


@pytest.mark.parametrize("head", ["dense", "fused"])
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_and_exact_head(compare, loss, head):
    layouts = BOTH if head == "fused" else [(3, "ddp"), (2, "sharded")]
    compare(dense_rows(f"loss={loss} head={head}"), EVERY_LAYOUT if loss == "lk" else layouts)


@pytest.mark.parametrize("loss", LOSSES)
def test_shards_smaller_than_k(compare, loss):
    compare(dense_rows(f"loss={loss} head=fused", {"data.num_labels": 5, "head.init": "random"}), [(3, "sharded")])


@pytest.mark.parametrize("loss", ["lk", "lk_smooth", "l3", "cross_entropy", "bce"])
def test_a_shard_without_labels(compare, loss):
    _, ranks = compare(dense_rows(f"loss={loss} head=fused", {"data.num_labels": 2, "k": 1}), [(3, "sharded")])
    assert [len(rank.labels) for rank in ranks] == [0, 1, 1]


@pytest.mark.parametrize("loss", ["lk", "lk_ranked", "lk_sparse", "l2", "l4"])
def test_equal_scores_overflow_each_shards_candidates(compare, loss):
    zeros = {"data.num_labels": 3500, "head.init": "random", "head.init_norm": 1e-300, "trainer.max_steps": 2}
    alone, ranks = compare(dense_rows(f"loss={loss} head=fused", zeros), [(3, "sharded")])
    assert not alone.start[VECTORS].any()
    assert all(rank.has_spilled for rank in ranks) == loss.startswith("lk")


def test_accumulation_and_clipping(compare, tmp_path):
    config = dense_rows("loss=lk head=fused", {"trainer.accumulate_grad_batches": 3})
    free = train(placed(config, tmp_path / "free"))
    config.trainer.gradient_clip_val = 0.05
    clipped, _ = compare(config, EVERY_LAYOUT)
    assert np.abs(clipped.tensors[VECTORS] - free.tensors[VECTORS]).max() > 1e-3, "the limit was never reached"


@pytest.mark.parametrize("tables, dense", [("adagrad", "adamw"), ("adam", "sgd")])
def test_adaptive_optimisers_and_weight_decay(compare, tables, dense):
    rules = {"optim.tables.name": tables, "optim.dense.name": dense, "optim.tables.lr": 0.05}
    compare(dense_rows("loss=lk head=fused", rules, {"optim.tables.weight_decay": 0.1}), BOTH)


@pytest.fixture
def sparse_rows(tmp_path):
    """Rows with up to three labels and five features, and some with none."""
    generator, lines = np.random.default_rng(0), ["61 30 20"]
    for _ in range(61):
        labels = np.sort(generator.choice(20, generator.integers(4), replace=False))
        features = np.sort(generator.choice(30, generator.integers(not len(labels), 6), replace=False))
        lines.append(" ".join([",".join(map(str, labels)), *(f"{feature}:1" for feature in features)]))
    path = tmp_path / "rows.txt"
    path.write_text("\n".join(lines) + "\n")
    files = {f"data.{split}": str(path) for split in ("train", "val", "test")}
    return files | {"model.dim": 6, "model.feature_dropout": 0.0}


@pytest.mark.parametrize("loss", ["lk_ranked", "l4", "cross_entropy", "bce"])
def test_bags_with_several_labels_or_none(compare, sparse_rows, loss):
    more = {"trainer.gradient_clip_val": 0.3, "trainer.accumulate_grad_batches": 2, "rare_label_power": 0.5}
    compare(config_for(f"data=files model=bag loss={loss} head=fused", sparse_rows, SHORT, EXACT, more), BOTH)


def test_feature_tables_exchange_only_touched_rows(workers, sparse_rows, tmp_path):
    path, sent = tmp_path / "wide.txt", []
    two_steps = {"data.train": str(path), "trainer.max_steps": 2}
    config = config_for("data=files model=bag head=fused", sparse_rows, SHORT, two_steps)
    for width in (30, 3000):  # Only features that some row has get a vector.
        lines = [f"{row % 20} {row % width}:1 {(row + 1) % width}:1\n" for row in range(3000)]
        path.write_text(f"3000 {width} 20\n" + "".join(lines))
        first = workers.run(2, train, placed(config, tmp_path / str(width), 2, "ddp"))[0]
        assert len(first.tensors["encoder.features.weight"]) == width
        sent.append(first.bytes_sent)
    assert sent[1] < 1.2 * sent[0]


def test_traffic_does_not_grow_with_the_labels(workers, tmp_path):
    sent = []
    for labels in (3000, 30_000):
        config = dense_rows("loss=lk head=fused", {"data.num_labels": labels, "head.init": "random"})
        config.head.init_norm = 10.0
        sent.append(workers.run(2, train, placed(config, tmp_path / str(labels), 2, "sharded"))[0].bytes_sent)
    assert sent[1] < 1.3 * sent[0]  # A threshold may take a round more; ten times the labels must not show.


@pytest.mark.parametrize("rows", [1, 3])
def test_each_row_counts_once(compare, rows):
    _, ranks = compare(dense_rows("loss=lk head=fused", {"data.val_rows": rows, "data.test_rows": 5}), BOTH)
    assert [(rank.metrics["val/rows"], rank.metrics["test/rows"]) for rank in ranks] == [(rows, 5)] * 3
    assert ranks[0].samples["test"].rows.tolist() == [0, 1, 2, 3, 4]


def test_ranks_agree_on_the_best_checkpoint_and_on_stopping(compare):
    often = {"trainer.max_epochs": 20, "trainer.check_val_every_n_epoch": 0.4, "checkpoint.patience": 2}
    alone, _ = compare(dense_rows("loss=lk head=fused", often), BOTH)
    assert alone.metrics["train/best_step"] <= alone.metrics["train/steps"] < 100


def test_shards_are_saved_as_one_model(compare, tmp_path):
    alone, _ = compare(dense_rows("loss=lk head=fused"), [(3, "sharded")], save_model=True)
    folder = tmp_path / "sharded3"
    np.testing.assert_allclose(load_model(folder / "model").label_vectors, alone.tensors[VECTORS], atol=1e-6)
    assert json.loads((folder / "metrics.json").read_text())["test/faiss_recall"] == 1


@pytest.mark.parametrize("precision, size, strategy", [("16-mixed", 3, "sharded"), ("bf16-mixed", 2, "ddp")])
def test_mixed_precision(workers, tmp_path, precision, size, strategy):
    """Rounding depends on how a batch is split, so the weights are only close."""
    config = dense_rows("loss=cross_entropy head=fused", {"trainer.precision": precision, "head.init_norm": 0.3})
    alone = train(placed(config, tmp_path / "alone"))
    ranks = workers.run(size, train, placed(config, tmp_path / "ranks", size, strategy))
    assert_same_tensors(ranks, joined(ranks))
    moved = np.linalg.norm(alone.tensors[VECTORS] - alone.start[VECTORS])
    assert np.linalg.norm(joined(ranks)[VECTORS] - alone.tensors[VECTORS]) < 0.1 * moved


@pytest.mark.parametrize("size, strategy", BOTH)
def test_ranks_skip_an_overflowing_step_together(workers, tmp_path, size, strategy):
    config = dense_rows("loss=cross_entropy head=fused", {"trainer.precision": "16-mixed", "head.init_norm": 30.0})
    ranks = workers.run(size, train, placed(config, tmp_path, size, strategy))
    assert_same_tensors(ranks, joined(ranks))
    scaler = json.loads(next(tmp_path.glob("checkpoints/*/state.json")).read_text())["loss_scaler"]
    assert 2**6 < scaler["scale"] < 2**16, "some of the 10 steps must overflow, and not all"


def test_the_shortlist_on_shards_is_as_accurate(workers, tmp_path):
    sizes = {"data.num_labels": 2000, "data.train_rows": 30_000, "data.val_rows": 100, "data.test_rows": 12_000}
    run = {"data.dim": 32, "data.batch_size": 512, "trainer.max_epochs": 4, "trainer.check_val_every_n_epoch": 4}
    config = config_for("data=synthetic model=linear loss=lk head=shortlist", sizes, run, {"head.cluster_size": 16})
    config.callbacks.regret, config.checkpoint.monitor = None, "val/r@5"
    alone = train(placed(config, tmp_path / "alone"))
    assert alone.metrics["test/r@5"] > 0.4
    assert max(entry.get("shortlist/labels_scored", 0) for entry in alone.history) < 0.6
    for size, strategy in [(2, "sharded"), (3, "sharded")]:
        ranks = workers.run(size, train, placed(config, tmp_path / f"{strategy}{size}", size, strategy))
        assert ranks[0].metrics["test/r@5"] == pytest.approx(alone.metrics["test/r@5"], abs=0.005)
        assert_same_tensors(ranks, joined(ranks))


def test_the_shortlist_with_an_empty_shard_and_idle_ranks(workers, tmp_path):
    config = dense_rows("loss=lk head=shortlist", {"data.num_labels": 2, "k": 1})
    alone = train(placed(config, tmp_path / "alone"))
    for strategy in ("sharded", "ddp"):
        ranks = workers.run(3, train, placed(config, tmp_path / strategy, 3, strategy))
        assert_same_tensors(ranks, alone.tensors, 1e-9)  # Both labels are always on the shortlist.


def test_the_public_head_under_torchs_ddp_matches_one_process(workers):
    for weights in workers.run(2, trained_on_share):
        for found, expected in zip(weights, trained_on_share(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def answers_of_a_job_without_a_folder(options):
    data = load_synthetic(50, 41, 13, 7, 6)  # The last batch leaves one of two ranks no row.
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh())
    config = TrainConfig.from_options({"k": 3, "data.batch_size": 10, "trainer.max_epochs": 2, **options})
    model = fit(config.with_options({"trainer.precision": 64, "device": "cpu"}), data, encoder=encoder)
    return model.predict(data.test.features.dense) if model.result.index else None


@pytest.mark.parametrize("strategy", ["ddp", "sharded"])
def test_rank_0_of_a_job_without_a_folder_gets_the_whole_model(strategy, workers):
    first, second = workers.run(2, answers_of_a_job_without_a_folder, {"trainer.devices": 2, "strategy": strategy})
    assert second is None
    for found, expected in zip(first, answers_of_a_job_without_a_folder({}), strict=True):
        assert found.labels == expected.labels and found.scores == pytest.approx(expected.scores, abs=1e-5)
