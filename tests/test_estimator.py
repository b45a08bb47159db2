import logging
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from sklearn import datasets
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score, make_scorer, top_k_accuracy_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from topk_train import Predictor, TopKClassifier
from topk_train.errors import UserError
from topk_train.estimator import classifier, small_data
from topk_train.ragged import Ragged

WORDS = ["tea", "ink", "oak", "fig", "elm", "rye", "cod", "tin"]
TEXTS, LABELS = [f"some {word}" for word in WORDS] * 6, [word.upper() for word in WORDS] * 6
QUICK = {"trainer.max_epochs": 2, "model.dim": 16}


@pytest.fixture(scope="module")
def fitted():
    return TopKClassifier(k=2, options=QUICK).fit(TEXTS, LABELS)


@pytest.fixture(scope="module")
def tagged():
    """Texts of one to three words, and a 0/1 matrix with a label for each word."""
    rng = np.random.default_rng(0)
    matrix = np.array([rng.permutation(8) < rng.integers(1, 4) for _ in range(400)])
    return [" ".join(np.array(WORDS)[row]) for row in matrix], matrix


@parametrize_with_checks([TopKClassifier(options={"trainer.max_steps": 12, "data.batch_size": 32})])
def test_scikit_learns_own_checks(estimator, check):
    """None is excused, and two skip themselves.

    The check of `predict_proba` does, because only a row's best labels are calibrated and so there is no such method.
    The check of the array API does unless SCIPY_ARRAY_API was set before scipy was imported.
    """
    check(estimator)


def test_column_names_are_checked_as_scikit_learn_does():
    check_dataframe_column_names_consistency("TopKClassifier", TopKClassifier(options={"trainer.max_steps": 1}))


@pytest.mark.parametrize(
    ("data", "k"),
    [
        (datasets.load_iris(return_X_y=True), 2),
        (datasets.load_breast_cancer(return_X_y=True), 1),
        (datasets.load_digits(return_X_y=True), 5),
        (datasets.make_blobs(200, centers=4, n_features=3, random_state=0), 3),
    ],
    ids=["iris", "binary", "digits", "blobs"],
)
def test_the_best_label_is_accurate_with_few_classes(data, k):
    X, X_test, y, y_test = train_test_split(*data, random_state=0, stratify=data[1])
    model = TopKClassifier().fit(X, y)
    assert model.k_ == k and model.metrics_["train/best_step"] == model.metrics_["train/steps"]
    assert np.mean(model.predict(X_test) == y_test) > 0.9
    expected = make_scorer(top_k_accuracy_score, response_method="decision_function", k=k)(model, X_test, y_test)
    assert model.score(X_test, y_test) == pytest.approx(expected)


@pytest.mark.parametrize("as_input", [list, pd.Series, lambda texts: pl.DataFrame({"text": texts})])
def test_a_class_with_one_row_is_not_lost_to_validation(as_input):
    rare = [f"rare{number}" for number in range(12)]
    model = TopKClassifier(options={"data.val_fraction": 0.3}).fit(as_input(TEXTS + rare), LABELS + rare)
    assert model.predict(rare).tolist() == rare and model.metrics_["val/rows"] == 18


def test_one_row_for_each_class_is_enough():
    assert TopKClassifier().fit(WORDS, range(8)).predict(WORDS).tolist() == list(range(8))


def test_spare_rows_leave_every_label_a_row():
    rng = np.random.default_rng(0)
    for seed in range(30):
        labels = Ragged.from_lists([rng.integers(20, size=rng.integers(4)) for _ in range(30)])
        held_out = small_data.spare_rows(labels, 8, seed)
        assert 0 < len(held_out) <= 8 and labels.lengths[held_out].all()
        assert set(labels.take(np.delete(np.arange(30), held_out)).ids) == set(labels.ids)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([10, -3, 2], np.int16),
        np.array([2.0, 10.0, 1.0], np.float32),
        np.array([True, False]),
        np.array(["10", "9", " the\u0301"]),
        np.array(["b", "a", "c"], object),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_single_labels_come_back_in_their_own_type(classes):
    texts, y = WORDS[: len(classes)] * 8, np.tile(classes, 8)
    model = TopKClassifier(options=QUICK).fit(texts, y)
    np.testing.assert_array_equal(model.classes_, np.sort(classes), strict=True)
    np.testing.assert_array_equal(model.predict(texts), y, strict=True)
    scores = model.decision_function(texts)
    assert (model.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(int)] == y).all()
    assert len(model.predict_topk(texts, 9, exclude=classes[:1])[0].labels) == len(classes) - 1


@pytest.mark.parametrize(
    "form",
    [
        lambda matrix: matrix.astype(np.uint8),
        lambda matrix: sparse.csc_matrix(matrix, dtype=np.float32),
        lambda matrix: pd.DataFrame(matrix, columns=WORDS),
        lambda matrix: pl.DataFrame(matrix.astype(np.int32), schema=WORDS),
        lambda matrix: pa.table(dict(zip(WORDS, matrix.T, strict=True))),
    ],
    ids=["array", "sparse", "pandas", "polars", "arrow"],
)
def test_a_matrix_comes_back_as_it_was_given(tagged, form):
    texts, matrix = tagged
    y = form(matrix)
    model = TopKClassifier(k=3, options=QUICK).fit(texts, y)
    found = model.predict(texts)
    assert type(found) is type(y) and found.shape == y.shape
    for attribute in ("dtype", "dtypes", "schema"):
        assert str(getattr(found, attribute, None)) == str(getattr(y, attribute, None))
    assert f1_score(matrix, found.toarray() if sparse.issparse(y) else np.array(found), average="micro") > 0.8
    assert model.score(texts, y) == model.score(texts, matrix) > 0.9
    assert model.classes_.tolist() == (WORDS if hasattr(y, "columns") else list(range(8)))


def test_a_row_gets_its_best_label_and_the_likely_ones(tagged):
    texts, y = tagged[0], [(10 * np.flatnonzero(row)).tolist() for row in tagged[1]]
    model, queries = TopKClassifier(k=3, options=QUICK).fit(texts, y), [*texts, "unknown"]
    found = model.predict(queries)
    for labels, best in zip(found, model.predict_topk(queries, probabilities=True), strict=True):
        likely = [int(label) for label, chance in zip(best.labels, best.probabilities, strict=True) if chance >= 0.5]
        assert labels == (likely or [int(best.labels[0])])
    assert {len(labels) for labels in found} == {1, 2, 3} and type(found[0][0]) is int
    # scikit-learn cannot stratify lists of labels, so the folds must be named.
    assert cross_val_score(model, texts, y, cv=KFold(2)).min() > 0.8


def test_a_label_with_a_text_needs_no_row():
    model = TopKClassifier(k=2, label_texts={**dict(enumerate(WORDS)), 20: "zebra"}, options=QUICK)
    model.fit(TEXTS, list(range(8)) * 6)
    assert model.classes_.tolist() == [*range(8), 20] and model.predict(["zebra"]).tolist() == [20]


def test_score_is_recall_with_weights_and_counts_unseen_labels_as_misses(fitted):
    texts, y = ["tea", "ink", "oak", "fig"], [["TEA"], ["INK", "new"], ["new"], []]
    assert fitted.score(texts, y) == (1 + 0.5 + 0 + 0) / 4
    assert fitted.score(texts, y, sample_weight=[1, 2, 1, 0]) == (1 + 2 * 0.5) / 4
    for weights in ([1, 2], [0, 0, 0, 0], [1, 1, 1, -1], [1, 1, 1, np.nan]):
        with pytest.raises(UserError, match="sample_weight"):
            fitted.score(texts, y, weights)
    with pytest.raises(UserError, match="X has 4 rows and y has 2"):
        fitted.score(texts, y[:2])


def test_copies_and_the_saved_folder_answer_alike(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    joblib.dump(fitted, tmp_path / "model.joblib")
    expected = Predictor.load(tmp_path / "model").predict(WORDS, probabilities=True)
    for model in (fitted, pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "model.joblib")):
        assert model.predict_topk(WORDS, probabilities=True) == expected


def test_the_seed_decides_the_model(fitted):
    same, other = (clone(fitted).set_params(seed=seed).fit(TEXTS, LABELS) for seed in (0, 1))
    assert same.predict_topk(WORDS) == fitted.predict_topk(WORDS) != other.predict_topk(WORDS)


def test_a_frame_of_mixed_columns_alone_and_in_pipelines():
    frame = pd.DataFrame({"note": TEXTS * 2, "shop": ["north"] * 48 + ["south"] * 48, "price": [1.5, None] * 48})
    y = frame["note"] + frame["shop"]
    columns = ColumnTransformer([("words", TfidfVectorizer(), "note"), ("shop", OneHotEncoder(), ["shop"])])
    model = TopKClassifier(k=1).fit(frame, y)
    assert model.feature_names_in_.tolist() == list(frame) and model.n_features_in_ == 3
    assert model.score(frame, y) == model.score(frame.to_dict("records"), y) > 0.9
    assert model.predict_topk(frame[["price", "shop", "note"]]) == model.predict_topk(frame)
    assert make_pipeline(columns, clone(model)).fit(frame, y).score(frame, y) > 0.9
    assert not hasattr(model.set_params(options=QUICK).fit(TEXTS, LABELS), "n_features_in_")


def test_a_grid_searches_single_options_in_two_processes():
    options = dict(QUICK)
    pipeline = make_pipeline(TfidfVectorizer(), TopKClassifier(k=1, options=options))
    search = GridSearchCV(pipeline, {"topkclassifier__options__model.dim": np.array([1, 32])}, cv=2, n_jobs=2)
    search.fit(TEXTS, LABELS)
    assert search.best_estimator_[-1].config_.model.dim == 32 and search.best_score_ == 1
    assert search.best_estimator_[-1].options == {**QUICK, "model.dim": 32} and options == QUICK


def test_an_own_encoder_is_copied_and_trained():
    X, y = datasets.make_blobs(90, random_state=1)
    encoder = torch.nn.Linear(2, 8)
    before = encoder.weight.clone()
    model = clone(TopKClassifier(k=1, encoder=encoder)).set_params(encoder=encoder).fit(X, y)
    assert pickle.loads(pickle.dumps(model)).score(X, y) > 0.9 and torch.equal(encoder.weight, before)


def test_a_saved_model_is_continued_with_its_labels(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    model = TopKClassifier(k=2, options={"init_from": tmp_path / "model", "trainer.max_epochs": 2})
    model.fit(["some ash", "some tea"] * 8, ["ASH", "TEA"] * 8)
    assert model.predict(["ash", "ink"]).tolist() == ["ASH", "INK"] and len(model.classes_) == 9


def host_state():
    loggers = [logging.getLogger(name) for name in ("", "topk_train", "pytorch_lightning", "lightning_fabric")]
    return {
        "seeds": (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "logging": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
    }


@pytest.mark.parametrize("in_thread", [False, True])
def test_fit_writes_nothing_and_leaves_the_process_as_it_was(fitted, tmp_path, monkeypatch, in_thread):
    monkeypatch.chdir(tmp_path)  # The data root lies in it too.
    before = host_state()
    model = clone(fitted).set_params(options__trainer__threads=torch.get_num_threads() + 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.fit, TEXTS, LABELS).result() if in_thread else model.fit(TEXTS, LABELS)
    assert model.score(TEXTS, LABELS) == 1
    assert host_state() == before and list(tmp_path.iterdir()) == []


def test_too_many_scores_are_refused(fitted, monkeypatch):
    monkeypatch.setattr(classifier, "MAX_DECISION_SCORES", 16)
    assert fitted.decision_function(WORDS[:2]).shape == (2, 8)
    with pytest.raises(UserError, match="at most 2 rows at a time"):
        fitted.decision_function(WORDS[:3])


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"k": 0}, LABELS, "k must be"),
        ({"options": {"k": 3}}, LABELS, "parameter of its own"),
        ({"options": {"trainer.epochs": 3}}, LABELS, "trainer.epochs"),
        ({"options": {"data.train": "rows.csv"}}, LABELS, "no option train"),
        ({"options": ["k"]}, LABELS, "must be a dict"),
        ({}, ["TEA"] * 48, "only one class"),
        ({}, [*LABELS[1:], None], "no label in row 47"),
        ({}, LABELS[1:], "48 rows, but y has 47"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_model(fitted, tmp_path, parameters, y, message):
    model = pickle.loads(pickle.dumps(fitted)).set_params(**parameters)
    with pytest.raises(UserError, match=message):
        model.fit(TEXTS, y)
    for use in (lambda: model.predict_topk(TEXTS), lambda: model.save(tmp_path / "model")):
        with pytest.raises(NotFittedError):
            use()
