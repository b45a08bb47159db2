"""The second stage through the whole product: fitted, measured, saved, and asked."""

import copy
import json
import logging
import pickle
from dataclasses import replace

import numpy as np
import pytest

from tests.server.live_server import serving
from topk_train import Predictor, TopKClassifier, from_arrays
from topk_train.data.chunk import LabelRows
from topk_train.errors import UserError
from topk_train.inference.evaluation import Evaluation
from topk_train.inference.input_files import EncodedRows
from topk_train.models.reranking.network_fitting import fit_ensemble, left_out_by
from topk_train.models.reranking.pool import Pool
from topk_train.training.config import TrainConfig
from topk_train.training.defaults import Statistics
from topk_train.training.fit import fit
from topk_train.training.reranking.held_out import folds_of, labels_to_bar
from topk_train.training.resolve import resolve

QUICK = {"model.dim": 8, "trainer.max_epochs": 1, "data.batch_size": 64, "trainer.enable_progress_bar": False}
RNG = np.random.default_rng(0)
WORDS = ["".join(letters) for letters in RNG.choice(list("abcdefghijklmnop"), (400, 7))]
LABELS = WORDS[:150]


def rows(count, seed):
    """A row mentions its label among other words, which a first stage this small cannot learn."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(LABELS, count).tolist()
    return [" ".join(rng.permutation([label, *rng.choice(WORDS[120:], 5)])) for label in labels], labels


TEXTS, TRUE = rows(200, 2)


def train(count=560, val=280, **options):
    dataset = from_arrays(*rows(count, 0), validation=rows(val, 1), test=(TEXTS, TRUE))
    return fit(TrainConfig.from_options(QUICK | options), dataset)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("second-stage") / "run"


@pytest.fixture(scope="module")
def trained(folder):
    return train(output_dir=str(folder), **{"callbacks.ranking.ks": [1, 100]})


@pytest.fixture(scope="module")
def plain():
    return train(rerank="none", **{"callbacks.ranking.ks": [1, 100]})


def test_it_helps_and_leaves_the_first_stage_as_it_was(trained, plain):
    assert (trained.config.rerank, plain.predictor.model.second_stage) == ("always", None)
    assert trained.metrics["test/p@1"] > plain.metrics["test/p@1"] + 0.2
    for name in ("val/first_stage_r@5", "test/first_stage_p@1", "test/first_stage_r@100"):
        assert trained.metrics[name] == plain.metrics[name.replace("first_stage_", "")]


def test_the_figures_are_those_of_the_saved_model(trained, folder):
    predictor = Predictor.load(folder / "model")
    answers = predictor.predict(TEXTS)
    assert np.mean([true in row.labels for true, row in zip(TRUE, answers, strict=True)]) == trained.metrics["test/r@5"]
    assert [predictor.names_of(ids[:5]) for ids in trained.result.samples["test"].ids] == [a.labels for a in answers]
    evaluation = Evaluation(predictor, 5, [1, 100])
    evaluation.update(EncodedRows(0, predictor.encode(TEXTS), LabelRows.of([[label] for label in TRUE]), None))
    for name in ("test/p@1", "test/ndcg@5", "test/psp@5", "test/r@100"):
        assert evaluation.results()[name] == pytest.approx(trained.metrics[name])


def test_a_split_larger_than_its_sample_is_measured_whole(monkeypatch):
    monkeypatch.setattr("topk_train.training.callbacks.sample.MOST_ROWS", 160)
    model = train()
    hits = [true == row.labels[0] for true, row in zip(TRUE, model.predict(TEXTS), strict=True)]
    assert len(model.result.samples["test"].rows) == 100 and model.metrics["test/p@1"] == np.mean(hits)


def test_copies_answer_alike(trained, folder, tmp_path):
    expected, loaded = trained.predict(TEXTS, probabilities=True), Predictor.load(folder / "model")
    loaded.save(tmp_path / "again")
    for other in (loaded, pickle.loads(pickle.dumps(loaded)), Predictor.load(tmp_path / "again")):
        assert other.predict(TEXTS, probabilities=True) == expected
    assert json.loads((folder / "model/model.json").read_text())["format_version"] == 2


def test_an_answer_does_not_depend_on_its_batch(trained):
    texts = [*TEXTS[:20], "", "?!", "\ud800", "tea " * 10**4]
    assert [trained.predict([text])[0] for text in texts] == trained.predict(texts)
    assert trained.predict([]) == []


@pytest.mark.parametrize("seed", range(4))
def test_k_exclude_and_only_choose_from_one_ranking(trained, seed):
    rng, text = np.random.default_rng(seed), TEXTS[seed : seed + 1]
    whole = trained.predict(text, k=1000, probabilities=True)[0]
    ranking = list(zip(whole.labels, whole.scores, whole.probabilities, strict=True))
    assert len(set(whole.labels)) == trained.predictor.num_labels and whole.scores == sorted(whole.scores, reverse=True)
    for count in (3, 140):
        chosen = [whole.labels[0], *rng.choice(whole.labels, count, replace=False)]
        for option in ("exclude", "only"):
            found = trained.predict(text, k=8, probabilities=True, **{option: chosen})[0]
            expected = [entry for entry in ranking if (entry[0] in chosen) == (option == "only")][:8]
            assert list(zip(found.labels, found.scores, found.probabilities, strict=True)) == expected


def test_probabilities_are_calibrated(trained):
    answers = trained.predict(TEXTS, probabilities=True)
    assert np.mean([row.probabilities[0] for row in answers]) == pytest.approx(trained.metrics["test/p@1"], abs=0.1)


def test_rows_of_the_encoded_array_keep_the_second_stage_and_plain_arrays_get_the_first(trained, plain):
    predictor, expected = trained.predictor, trained.predict(TEXTS[:6])
    hidden, query = predictor.encode(TEXTS[:6]), predictor.query()
    assert predictor.answer(np.split(hidden, [2])[1], query) == expected[2:]
    assert predictor.answer(hidden[[4, 1], :], query) == [expected[4], expected[1]]
    for same in (hidden.copy(), copy.deepcopy(hidden), pickle.loads(pickle.dumps(hidden))):
        assert predictor.answer(same, query) == expected
    assert predictor.answer(np.array(hidden), query) == plain.predict(TEXTS[:6]) != expected


def test_a_row_without_features_gets_the_first_stage_answer(trained, plain):
    found, expected = (model.predict(["???"], k=50, probabilities=True)[0] for model in (trained, plain))
    assert found.blind and found == expected


def test_the_server_answers_with_it(trained):
    with serving(trained.predictor) as client:
        assert client.get("/v1/model").json()["second_stage"] == "neighbours, centroids, cues, names"
        answer = client.post("/v1/predict", json={"inputs": TEXTS[:3]}).json()
    assert [row["labels"] for row in answer["predictions"]] == [row.labels for row in trained.predict(TEXTS[:3])]


def test_resuming_builds_it_again(trained, folder, caplog):
    with caplog.at_level(logging.INFO, "topk_train"):
        again = train(output_dir=str(folder), resume="auto", **{"callbacks.ranking.ks": [1, 100]})
    assert again.predict(TEXTS) == trained.predict(TEXTS)
    assert "holds the features and labels of its training rows" in caplog.text


def test_with_few_validation_rows_it_learns_from_folds_and_keeps_every_training_row():
    model = train(count=300, val=10).predictor.model
    assert model.second_stage.calibration.rows == 310
    assert len(model.second_stage.reranker.sources[0].row_labels) == model.train_rows == 300


def test_the_estimator_scores_every_class_as_it_ranks_them():
    model = TopKClassifier(options=QUICK | {"data.val_fraction": 0.35}).fit(*rows(600, 0))
    assert model.predictor_.model.second_stage is not None
    scores = model.decision_function(TEXTS[:20])
    assert model.classes_[scores.argmax(axis=1)].tolist() == model.predict(TEXTS[:20]).tolist()
    expected = [row.scores for row in model.predict_topk(TEXTS[:20], k=len(model.classes_))]
    np.testing.assert_allclose(-np.sort(-scores, axis=1), expected, atol=1e-4)


def test_folds_part_the_training_rows():
    dataset = from_arrays([f"row{number}" for number in range(200)], ["a", "b"] * 100)
    folds = list(folds_of(dataset, 0, 1000))
    assert sorted(text for fold in folds for text in fold.val.texts) == sorted(dataset.train.texts)
    assert all(sorted([*fold.train.texts, *fold.val.texts]) == sorted(dataset.train.texts) for fold in folds)


def test_it_stays_off_where_labels_are_noise(caplog):
    # Each validation text comes with every label in turn, so no order of the labels is better than another.
    validation = [text for text in TEXTS[:40] for _ in range(4)], list("abcd") * 40
    dataset = from_arrays(rows(200, 0)[0], list("abcd") * 50, validation=validation)
    with caplog.at_level(logging.INFO, "topk_train"):
        model = fit(TrainConfig.from_options(QUICK | {"k": 2}), dataset)
    assert model.predictor.model.second_stage is None and "does not clearly help" in caplog.text
    assert not any("first_stage" in name for name in model.metrics)


def test_a_member_is_not_fitted_to_the_rows_that_judge_it():
    rng = np.random.default_rng(0)
    pool = Pool(np.tile(np.arange(8), (30, 1)), rng.random((30, 8, 4), np.float32), np.zeros(30, bool))
    targets = np.eye(8)[rng.integers(8, size=30)]
    changed = np.where(left_out_by(30)[:, None] == 0, np.roll(targets, 1, axis=1), targets)
    before, after = (fit_ensemble(pool, each, 2, 0).hidden_weights for each in (targets, changed))
    assert np.allclose(before[0], after[0], atol=1e-5) and not np.allclose(before[1], after[1], atol=1e-2)


def test_labels_that_only_validation_rows_put_on_the_list_are_barred():
    listed = {label: label for label in "abc"}
    arrays, val = (["x y", "y z"], ["a", "b"]), (["z"], ["c"])
    assert labels_to_bar(from_arrays(*arrays, validation=val, label_texts=listed)).tolist() == [False, False, True]
    assert labels_to_bar(from_arrays(*arrays, validation=val, label_texts=listed | {"d": "d", "e": "e"})) is None


def test_effort_orders_the_work_and_a_light_bag_needs_a_second_stage():
    data = Statistics("text", 50_000, 20_000, 80_000, 2.0, 40.0, knows_p=False)

    def work(data=data, **options):
        chosen = resolve(TrainConfig.from_options(options), data)
        return chosen.trainer.max_epochs * (chosen.model.dim if chosen.model.kind == "bag" else 1)

    assert work(effort="quick") < work() < work(rerank="none") < work(effort="thorough")
    assert work(effort="quick", rerank="none") < work(rerank="none")
    assert work(replace(data, rows=1000)) == work(replace(data, rows=1000), rerank="none")
    assert work(replace(data, kind="image"), effort="quick") < work(replace(data, kind="image"))
    assert work(effort="quick", **{"model.dim": 10, "trainer.max_epochs": 7}) == 70


def test_where_it_is_off_from_the_start():
    data = Statistics.of(from_arrays(*rows(50, 0)))
    assert resolve(TrainConfig(), data).rerank == "auto"
    assert resolve(TrainConfig(), data, earlier={"k": 5}).rerank == "none"  # A checkpoint from before the setting.
    for other in (replace(data, kind="image"), replace(data, knows_p=True)):
        assert resolve(TrainConfig(), other).rerank == "none"
        with pytest.raises(UserError, match="rerank=always needs"):
            resolve(TrainConfig(rerank="always"), other)


def test_a_sentence_encoder_is_one_more_source(tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    transformers.BertTokenizerFast.from_pretrained(tmp_path).save_pretrained(tmp_path)

    model = train(rerank_encoder=str(tmp_path))
    model.save(tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(Predictor.load(tmp_path / "model")))
    assert loaded.predict(TEXTS[:9]) == model.predict(TEXTS[:9])
    source = loaded.model.second_stage.reranker.sources[-1]
    found = source.look_up(loaded.encode(LABELS[:1]).content)
    assert found.proposed[0, 0] == loaded.id_of(LABELS[0])
    assert found.evidence(found.proposed[:, :1])[0, 0, 0] == pytest.approx(1, abs=1e-2)
