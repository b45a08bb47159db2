"""The bias, blind rows, labels with no row, and the baseline, through whole runs."""

import io
import json

import numpy as np
import pytest

from topk_train import Predictor, TrainConfig, fit, from_arrays
from topk_train.cli.summary import results_table
from topk_train.inference.output_files import PredictionWriter


def trained(dataset, **options):
    return fit(TrainConfig.from_options({"k": 1, "model.dim": 32, "trainer.max_epochs": 3, **options}), dataset)


@pytest.fixture(scope="module")
def animals():
    texts, labels = ["stripes"] * 40 + ["ants", "ants", ""], ["zebra"] * 40 + ["aardvark"] * 3
    return trained(from_arrays(texts, labels, validation=(["stripes", "ants"], ["zebra", "aardvark"])))


def test_a_blind_row_gets_the_commonest_labels_and_says_so(animals, tmp_path):
    animals.save(tmp_path / "model")
    blind, seeing = Predictor.load(tmp_path / "model").predict(["qqqq", "ants"], k=2, probabilities=True)
    assert blind.labels == ["zebra", "aardvark"] and blind.probabilities == pytest.approx([40 / 43, 3 / 43])
    assert blind.to_json()["blind"] is True and "blind" not in seeing.to_json() and seeing.labels[0] == "aardvark"
    assert animals.predict(["qqqq"], exclude=["zebra"])[0].labels == ["aardvark"]
    assert animals.predict(["qqqq"], k=2, threshold=0.5)[0].labels == ["zebra"]


def test_blind_rows_are_written_in_every_format(animals):
    as_json, as_csv = io.BytesIO(), io.BytesIO()
    for file in (as_json, as_csv):
        PredictionWriter(file, file is as_csv, 1, False).write(0, None, animals.predict(["qqqq"]))
    assert json.loads(as_json.getvalue())["blind"] and as_csv.getvalue().splitlines()[1].startswith(b"0,,zebra,0.93")


def test_the_baseline_stands_beside_the_figures(animals):
    assert (animals.metrics["val/p@1"], animals.metrics["val/baseline_p@1"]) == (1, 0.5)
    assert "p@1 1.0000 0.5000" in " ".join(results_table(animals.metrics, 1).split())


def test_centred_features_need_the_bias_to_reach_the_baseline_and_a_run_under_it_warns(caplog):
    rng = np.random.default_rng(0)
    rows = [dict(enumerate(row)) for row in rng.standard_normal((600, 4)).tolist()]
    dataset = from_arrays(rows, rng.choice(3, 600, p=[0.1, 0.8, 0.1]), val_fraction=0.3)
    options = {"model.rectify": False, "rerank": "none"}
    with_bias, without = (trained(dataset, **options, **{"model.bias": bias}) for bias in ("auto", False))
    assert with_bias.metrics["val/p@1"] >= with_bias.metrics["val/baseline_p@1"] > without.metrics["val/p@1"] + 0.2
    assert f"commonest labels: val/r@1 is {without.metrics['val/r@1']:.4f}" in caplog.text


def test_labels_with_a_text_and_no_row_are_found_through_the_index(tmp_path):
    rng = np.random.default_rng(0)
    texts = {f"label{n}": f"w{n} w{n + 2000}" for n in range(1100)}
    labels = [f"label{n}" for n in rng.zipf(1.3, 1500) % 1000]
    rows = [f"{texts[label]} w{rng.integers(300)}" for label in labels]
    dataset = from_arrays(rows, labels, label_texts=texts, word_pieces=False)
    model = trained(dataset, **{"k": 3, "model.dim": 255, "data.batch_size": 128, "callbacks.retrieval.kind": "ivfpq"})
    model.save(tmp_path / "model")
    predictor, unseen = Predictor.load(tmp_path / "model"), list(texts)[1000:]
    assert predictor.model.index.unseen_codes.codes is not None
    found = predictor.predict([texts[label] for label in unseen])
    assert sum(label in each.labels for label, each in zip(unseen, found, strict=True)) >= 97
    assert model.metrics["val/faiss_recall_unseen_by_text"] >= 0.95 and "val/faiss_recall_rare" in model.metrics
    assert predictor.predict([""]) == predictor.predict([""], exact=True)
