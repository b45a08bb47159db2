import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.guide_commands import run_guide
from topk_train import Predictor, TopKClassifier, from_arrays
from topk_train.errors import UserError
from topk_train.inference.saved_model import load_model
from topk_train.training.config import TrainConfig
from topk_train.training.continuation import model_start
from topk_train.training.fit import fit
from topk_train.training.updating.memory import Memory

OLD, NEW = range(20), range(20, 22)


def rows(topics, count, seed):
    """Texts with a few of their topic's own words, now and then its name, and many words that all topics share."""
    rng = np.random.default_rng(seed)
    chosen = rng.choice(topics, count)
    texts = [
        " ".join(
            [*(f"t{topic}w{word}" for word in rng.integers(12, size=3)), *(f"w{w}" for w in rng.integers(90, size=8))]
        )
        + f" topic{topic}" * int(rng.random() < 0.3)
        for topic in chosen
    ]
    return texts, [f"code{topic}" for topic in chosen]


def configured(**options):
    return TrainConfig.from_options({"k": 2, "model.dim": 32, "trainer.enable_progress_bar": False, **options})


def updated(model, data, validation=None, label_texts=None, **options):
    config = configured(**options)
    start = model_start(model, config)
    return fit(
        config, data and from_arrays(*data, validation=validation, label_texts=label_texts, start=start), start=model
    )


def accuracy(model, data):
    return np.mean(
        [answer.labels == [label] for answer, label in zip(Predictor(model).predict(data[0], 1), data[1], strict=True)]
    )


def counts_of(model):
    return dict(zip(model.label_names, model.label_counts.tolist(), strict=True))


FIRST, HELD_OUT, TEST = rows(OLD, 600, 0), rows(OLD, 150, 1), rows(OLD, 300, 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A saved model with a second stage."""
    dataset = from_arrays(*FIRST, validation=HELD_OUT, label_texts={f"code{topic}": f"topic{topic}" for topic in OLD})
    config = configured(rerank="always", effort="quick", **{"trainer.max_epochs": 4, "data.batch_size": 32})
    path = tmp_path_factory.mktemp("run") / "model"
    model = fit(config, dataset).predictor.model
    model.changed(subsets={"some": np.array([0, 11, 13])}, threshold=0.01).save(path)
    return path


@pytest.fixture(scope="module")
def first(folder):
    return load_model(folder)


def test_an_update_learns_new_labels_and_keeps_the_rest(folder, first):
    files, vectors = {path: path.read_bytes() for path in folder.rglob("*.*")}, first.label_vectors.clone()
    news = rows(NEW, 60, 3)
    model = updated(first, news, validation=rows(NEW, 9, 4)).predictor.model
    assert accuracy(model, rows(NEW, 100, 5)) > 0.95 and accuracy(model, TEST) >= accuracy(first, TEST) - 0.01 > 0.9
    assert counts_of(model) == counts_of(first) | {label: news[1].count(label) for label in news[1]}
    assert model.train_rows == len(model.second_stage.reranker.stored_split()) == 660
    assert (model.calibration, model.second_stage.calibration) == (first.calibration, first.second_stage.calibration)
    assert list(model.label_texts)[:20] == list(first.label_texts) and model.threshold == first.threshold
    assert first.label_vectors.equal(vectors) and files == {path: path.read_bytes() for path in folder.rglob("*.*")}


def test_rows_of_any_earlier_run_neither_validate_nor_count_again(first):
    april, may, unseen = rows(OLD, 30, 6), rows(OLD, 30, 7), rows(OLD, 7, 8)

    def joined(*parts):
        return tuple([item for part in parts for item in part[column]] for column in (0, 1))

    second = updated(first, april, validation=unseen).predictor.model
    third = updated(second, joined(FIRST, may), validation=joined(FIRST, HELD_OUT, april, unseen))
    assert third.metrics["val/rows"] == 7
    assert third.predictor.model.label_counts.sum() == third.predictor.model.train_rows == 660
    assert not any(key.startswith("val/") for key in updated(second, may, validation=april).metrics)
    for_first_stage = updated(second, may, validation=HELD_OUT).metrics
    assert for_first_stage["val/rows"] == 150 and "val/first_stage_r@2" not in for_first_stage


def test_an_update_as_large_as_the_model_trains_fully_and_keeps_the_old_labels(first):
    model = updated(first, rows(NEW, 600, 3), validation=rows(range(22), 300, 4), rerank="always", effort="quick")
    model = model.predictor.model
    assert model.calibration.rows == model.second_stage.calibration.rows == 300 and model.threshold is None
    assert len(model.second_stage.reranker.stored_split()) == 1200 and accuracy(model, TEST) > 0.9


def test_labels_are_added_by_name_and_stay_retired(first):
    changed = updated(first, None, add_labels=["zebra"], retire_labels=["code11"]).predictor
    model, others = changed.model, rows([topic for topic in OLD if topic != 11], 200, 9)
    assert counts_of(model) == {name: n for name, n in counts_of(first).items() if name != "code11"} | {"zebra": 0}
    assert changed.predict(["a zebra"], 1)[0].labels == ["zebra"]
    assert accuracy(model, others) >= accuracy(first, others) - 0.01
    assert changed.names_of(model.subsets["some"]) == ["code0", "code13"]

    retired_rows = rows([11, 12], 30, 10)
    later = updated(model, retired_rows).predictor.model
    assert "code11" not in later.label_names and counts_of(later)["code12"] > counts_of(model)["code12"]
    assert counts_of(updated(later, retired_rows, add_labels=["code11"]).predictor.model)["code11"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retire_labels": ["code99"]}, "no label 'code99'"),
        ({"retire_labels": ["code1"], "add_labels": ["code1"]}, "in add_labels and in retire_labels"),
        ({"retire_labels": [f"code{topic}" for topic in OLD]}, "leaves 0 labels"),
        ({"add_labels": ["zebra"], "init_from": None}, "set init_from"),
        ({"output_dir": ".."}, "would change the model"),
        ({"output_dir": "inside"}, "would change the model"),
    ],
)
def test_a_bad_update_gets_one_message(folder, monkeypatch, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises(UserError, match=message):
        fit(configured(**{"init_from": folder, **options}))
    assert not Path("inside").exists()


def test_a_model_keeps_a_sample_of_rows_unless_rerank_is_none(tmp_path):
    rng = np.random.default_rng(0)
    centres, labels = 2 * rng.normal(size=(8, 10)), np.append(rng.integers(7, size=600), [7] * 40)
    points = centres[labels] + rng.normal(size=(640, 10))
    for rerank, keeps_rows in (("auto", True), ("none", False)):
        model = TopKClassifier(k=2, options={"rerank": rerank, "trainer.max_epochs": 3}).fit(points[:400], labels[:400])
        before = np.mean(model.predict(points[400:600]) == labels[400:600])
        model.partial_fit(points[600:630], labels[600:630]).save(tmp_path / rerank)
        assert (Memory.of(load_model(tmp_path / rerank).history).sample is not None) == keeps_rows
        assert np.mean(model.predict(points[630:]) == 7) >= 0.8
        if keeps_rows:
            assert np.mean(model.predict(points[400:600]) == labels[400:600]) >= before - 0.02


def test_a_model_of_format_1_can_be_updated():
    first = load_model(Path(__file__).parents[1] / "inference" / "released" / "v1" / "model")
    config, texts = TrainConfig.from_options({"k": first.k}), first.featurizer.words[:40]
    dataset = from_arrays(["zebra stripes", "zebra herd"] * 4, ["zebra"] * 8, start=model_start(first, config))
    before, after = Predictor(first), fit(config, dataset, start=first).predictor
    same = [
        old.labels[0] in new.labels for old, new in zip(before.predict(texts, 1), after.predict(texts), strict=True)
    ]
    assert np.mean(same) >= 0.9 and after.predict(["zebra"], 1)[0].labels == ["zebra"]


def test_partial_fit_grows_the_classes_in_their_own_type():
    texts, labels = rows(range(4), 80, 0)
    model = TopKClassifier(k=2, options={"model.dim": 16, "rerank": "none", "trainer.max_epochs": 4})
    model.partial_fit(texts, [int(label[4:]) for label in labels], classes=range(5))
    assert model.classes_.tolist() == [0, 1, 2, 3, 4]
    earlier, answers = copy.copy(model), model.predict_topk(texts)
    model = pickle.loads(pickle.dumps(model)).partial_fit(["a zebra"], [9])
    assert model.classes_.tolist() == [0, 1, 2, 3, 4, 9] and model.predict(["zebra"]).tolist() == [9]
    model.set_params(options__retire_labels=[0]).partial_fit(["t1w1", "t0w1"], [1, 0])
    assert model.classes_.tolist() == [1, 2, 3, 4, 9] and model.decision_function(texts).shape == (80, 5)
    with pytest.raises(UserError, match="must match"):
        earlier.partial_fit(texts, [1])
    assert earlier.predict_topk(texts) == answers


def test_partial_fit_takes_a_matrix_with_another_column():
    texts, labels = rows(range(4), 80, 0)
    model = TopKClassifier(k=2, options={"model.dim": 16, "rerank": "none"}).fit(texts, pd.get_dummies(labels))
    matrix = pd.get_dummies(pd.Categorical(["zebra"] * 3, ["zebra", *model.classes_]))
    assert model.partial_fit(["a zebra"] * 3, matrix).predict(["zebra"]).idxmax(axis=1).tolist() == ["zebra"]


def test_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_guide("updating.md")["found"] == ["food", "drink"]
    april, may = (Predictor.load(f"outputs/{month}/model") for month in ("april", "may"))
    assert april.predict(["boiling rice"], 1)[0].labels == ["rice"] and april.id_of("storage") is not None
    assert may.predict(["pasta"], 1)[0].labels == ["pasta"] and may.id_of("storage") is None
    assert "val/rows" not in json.loads(Path("outputs/may/metrics.json").read_text())
