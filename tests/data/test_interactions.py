import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient

from tests.cli.in_process import run_command
from tests.guide_commands import run_guide
from topk_train import Predictor
from topk_train.data.sets.interactions import load_interactions
from topk_train.errors import UserError
from topk_train.models.encoders.history import HistoryEncoder
from topk_train.models.inputs import to_inputs
from topk_train.models.table import Table
from topk_train.server.app import create_app
from topk_train.training.config import TrainConfig
from topk_train.training.fit import fit


def walks(users=120, items=30, seed=0):
    """Each user steps along a ring of items, mostly by one."""
    rng = np.random.default_rng(seed)
    steps = (rng.integers(items) + rng.choice([1, 1, 1, 2], rng.integers(1, 10)).cumsum() for _ in range(users))
    return {f"user {user}": [f"item {item % items}" for item in walk] for user, walk in enumerate(steps)}


def log_of(histories, seed=0):
    rows = [(user, item, time) for user, items in histories.items() for time, item in enumerate(items)]
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sample(frac=1, random_state=seed)


def rows_of(dataset, split):
    """Each row's seen items and its label, by name."""
    names, seen = np.array(dataset.label_names), split.excluded.take(np.arange(len(split)))
    return sorted((names[seen.row(row)].tolist(), names[split.labels.ids[row]]) for row in range(len(split)))


@pytest.fixture(scope="module")
def trained():
    config = TrainConfig.from_options({"k": 3, "trainer.max_epochs": 4, "data.batch_size": 64})
    return fit(config, load_interactions(log_of(walks())))


def test_the_last_item_tests_the_one_before_validates_and_the_rest_train():
    histories = walks()
    dataset = load_interactions(log_of(histories), max_history=3)
    for split, back in ((dataset.test, 1), (dataset.val, 2)):
        expected = [(items[:-back], items[-back]) for items in histories.values() if len(items) > back]
        assert rows_of(dataset, split) == sorted(expected)
    prefixes = [items[:end] for _, items in sorted(histories.items()) for end in range(2, len(items) - 1)]
    assert [dataset.label_names[label] for label in dataset.train.labels.ids] == [items[-1] for items in prefixes]
    cut = dataset.train.features.take(np.arange(len(prefixes))).bags
    whole = dataset.featurizer.transform([items[:-1] for items in prefixes]).bags
    assert cut.ids.tolist() == whole.ids[whole.values > 0].tolist() and len(cut.ids) < len(whole.ids)
    np.testing.assert_array_equal(cut.values, whole.values[whole.values > 0])


def test_a_split_in_time_keeps_the_future_out_of_training():
    histories = walks()
    dataset = load_interactions(log_of(histories), split_time=6)
    for split, times in ((dataset.test, range(6, 10)), (dataset.val, [5])):
        expected = [(items[:time], items[time]) for items in histories.values() for time in times if time < len(items)]
        assert rows_of(dataset, split) == sorted(expected)
    assert len(dataset.train) == sum(len(items[1:5]) for items in histories.values())


def test_a_long_history_is_stored_once():
    dataset = load_interactions(log_of({"ada": list(map(str, range(20_000)))}))
    assert len(dataset.train) == 19_997 and len(dataset.train.features.bags.ids) == 20_000


def test_order_format_and_spelling_of_the_log_do_not_count(tmp_path):
    log = log_of(walks(20) | {"zed": ["007", "7", "a b", "007 "]})
    log["time"] //= 2  # Events tie.
    expected = load_interactions(log)
    assert {"007", "7", "a b"} < set(expected.label_names)
    dated = log.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(log["time"], "D")).iloc[::-1]
    renamed = pd.concat([dated, dated[:5]]).set_axis(["User ID", "productId", "Timestamp"], axis=1).assign(rating=5)
    renamed.to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    renamed.to_parquet(tmp_path / "b.parquet")
    log.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    for name in ("a.csv", "b.parquet", "c.jsonl"):
        assert load_interactions(tmp_path / name).fingerprint == expected.fingerprint
    log.to_csv(tmp_path / "d.tsv", sep="\t", index=False, header=False)
    named = load_interactions(
        tmp_path / "d.tsv", column_names="a,b,c", user_column="a", item_column="b", time_column="c"
    )
    assert named.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("user,item,time\na,x,1\na,y,01/02/2024\n", {}, r"log.csv, line 3.*no time"),
        ("user,item,time\na,x,1\na,y,2024-02-01\n", {}, r"log.csv, line 3.*mixes dates and numbers"),
        ("user,item,time\na,x,1\na,,2\n", {}, r"log.csv, line 3.*id is missing"),
        ("user,item\na,x\n", {}, r"log.csv.*no column holds the time.*time_column"),
        ("user,item,time\n", {}, "no events"),
        ("user,item,time\na,x,1\na,y,2\n", {}, "no train row"),
        ("user,item,time\na,x,1\na,y,2\n", {"split_time": 9}, "after the first time, 1, and up to 2"),
        ("user,item,time\na,x,1\na,y,2\n", {"split_time": "2024-01-01"}, "must be a number"),
        ("user,item,time\na,x,1\n", {"recency": -1}, "recency must be"),
    ],
)
def test_a_bad_log_gets_one_message(tmp_path, text, options, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load_interactions(tmp_path / "log.csv", **options)


def test_held_out_repeats_are_pointed_out(caplog):
    log = log_of({"ada": ["a", "b", "c", "d", "a"]})
    with caplog.at_level(logging.WARNING):
        assert load_interactions(log, allow_repeats=True).test.excluded is None and not caplog.text
        load_interactions(log)
    assert "1 of the 2 held-out events" in caplog.text


def test_the_encoder_and_its_bag_equal_the_plain_formula():
    torch.manual_seed(0)
    encoder, dataset = HistoryEncoder.for_dataset(load_interactions(log_of(walks(9))), dim=6, dropout=0.0)
    labels = Table(torch.randn(dataset.num_labels, 6))
    encoder.share_with(labels)
    inputs = to_inputs(dataset.train.features.take(np.arange(8)))
    own, shared = (table.weight.clone().requires_grad_() for table in (encoder.features, labels))
    weights = torch.zeros(8, len(own)).index_put(
        (torch.repeat_interleave(inputs.offsets.diff()), inputs.ids), inputs.values
    )
    expected, hidden = (weights @ (own + 4 * shared))[:, :-2], encoder(inputs)
    torch.testing.assert_close(hidden[:, :-2], expected)
    torch.testing.assert_close(encoder.as_bag()(inputs), hidden)
    for output in (hidden[:, :-2], expected):
        output.square().sum().backward()
    for table, plain in ((encoder.features, own), (labels, shared)):
        rows, values = table.pending[0].rows()
        torch.testing.assert_close(torch.zeros_like(plain).index_add(0, rows, values), plain.grad)


def test_the_figures_are_those_of_ranking_unseen_items(trained):
    histories = [items for items in walks().values() if len(items) > 1]
    counts = dict(zip(trained.predictor.model.label_names, trained.predictor.model.label_counts, strict=True))
    answers = trained.predict([items[:-1] for items in histories], 30, allow_repeats=True)
    rankings = {
        "": [answer.labels for answer in answers],
        "baseline_": [sorted(counts, key=lambda item: -counts[item])] * 120,
    }
    for prefix, ranked in rankings.items():
        unseen = (
            [item for item in ranking if item not in items[:-1]]
            for items, ranking in zip(histories, ranked, strict=False)
        )
        ranks = np.array([ranking.index(items[-1]) for items, ranking in zip(histories, unseen, strict=True)])
        assert trained.metrics[f"test/{prefix}r@10"] == pytest.approx(np.mean(ranks < 10))
        assert trained.metrics[f"test/{prefix}ndcg@10"] == pytest.approx(np.mean((ranks < 10) / np.log2(ranks + 2)))
    assert trained.metrics["test/r@3"] > 0.7 > trained.metrics["test/baseline_r@10"]


def test_order_counts_and_seen_items_are_left_out_over_http_too(trained):
    ahead, back = trained.predict([["item 3", "item 20"], ["item 20", "item 3"]], 1)
    assert ahead.labels[0] in ("item 21", "item 22") and back.labels[0] in ("item 4", "item 5")
    seen = [f"item {item}" for item in range(28)] * 3  # Longer than `max_history`.
    with TestClient(create_app(trained.predictor)) as client:

        def ask(inputs, **options):
            return client.post("/v1/predict", json={"inputs": inputs, **options})

        nearly_all, unknown = ask([seen, ["unknown"]], probabilities=True).json()["predictions"]
        assert sorted(nearly_all["labels"]) == ["item 28", "item 29"] and unknown["blind"]
        assert len(ask([seen], allow_repeats=True).json()["predictions"][0]["labels"]) == 3
        assert "a history is a list" in ask(["item 3 item 4"]).json()["detail"]


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_guide("recommending.md")
    assert "sencha" in variables["unseen"] and not {"kettle", "teapot"} & set(variables["unseen"])
    metrics, figures = (json.loads(Path("outputs", name).read_text()) for name in ("shop/metrics.json", "figures.json"))
    for key in ("test/r@10", "test/ndcg@10", "test/baseline_r@10", "test/rows"):
        assert figures[key] == pytest.approx(metrics[key])
    seen = pd.read_csv("data/samples/purchases.csv").groupby("user")["item"].agg(set)
    answers = list(map(json.loads, Path("outputs/next.jsonl").read_text().splitlines()))
    assert [answer["id"] for answer in answers] == seen.index.tolist()
    assert not any(seen[answer["id"]].intersection(answer["labels"]) for answer in answers)

    Path("asked.jsonl").write_text('{"id": 7, "history": ["kettle", "teapot"], "label": "sencha"}\n')
    run_command("predict", model_dir="outputs/live/model", input="asked.jsonl", k=3, output="found.jsonl")
    assert json.loads(Path("found.jsonl").read_text())["labels"] == variables["unseen"]
    run_command("evaluate", model_dir="outputs/live/model", input="asked.jsonl", k=3, output="measured.json")
    assert json.loads(Path("measured.json").read_text())["test/r@3"] == 1
    assert Predictor.load("outputs/in-time/model").input_kind == "history"
