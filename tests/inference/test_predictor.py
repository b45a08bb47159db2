import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from tests.inference.sample_models import random_texts, save_identity_model, save_kitchen_model
from topk_train import Predictor
from topk_train.errors import UserError


@pytest.fixture
def identity(tmp_path):
    def load(**overrides):
        return Predictor.load(save_identity_model(tmp_path / "model", **{"label_names": list("abcd")} | overrides))

    return load


def test_text_gives_named_labels(kitchen):
    (prediction,) = kitchen.predict(["How long should green tea steep?"])
    assert set(prediction.labels[:2]) == {"tea", "timing"}
    assert len(prediction.scores) == 3 and prediction.probabilities is None
    assert len(kitchen.predict([""], k=1000)[0].labels) == kitchen.num_labels
    assert kitchen.predict([]) == []


def test_frames_series_and_records_give_the_answers_of_their_texts(kitchen):
    texts = ["green tea", None, "stale bread"]
    expected = kitchen.predict([text or "" for text in texts])
    frame = pd.DataFrame({"id": [1, 2, 3], "text": texts})
    for inputs in (frame, frame["text"], pl.DataFrame({"text": texts}), frame.to_dict("records"), np.array(texts)):
        assert kitchen.predict(inputs) == expected
    assert kitchen.predict(frame[:0]) == []


def test_matrices_give_the_answers_of_their_rows(identity, tmp_path):
    rows = np.array([[4.0, 0, 2, 1], [0, 1, 0, 3]])
    dense, bags = identity(), Predictor.load(save_kitchen_model(tmp_path / "bags", "kitchen.xmc.txt"))
    for inputs in (rows, sparse.csr_matrix(rows), sparse.coo_array(rows), pd.DataFrame(rows)):
        assert dense.predict(inputs) == dense.predict(rows.tolist())
        assert bags.predict(inputs) == bags.predict([dict(enumerate(row)) for row in rows.tolist()])


def test_labels_without_names_are_their_ids(identity):
    predictor = identity(label_names=None)
    assert predictor.predict(np.array([[1, 3, 2, 0]]), exclude=[2])[0].labels == ["1", "0", "3"]
    assert [predictor.id_of(name) for name in ("3", "4", "03", "-1", "²", "9" * 5000)] == [3] + [None] * 5


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"exclude": ["é1"], "probabilities": True}])
def test_answers_are_the_same_in_any_batch_and_thread(indexed, options):
    texts = random_texts(400, seed=1)
    together = indexed.predict(texts, **options)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda text: indexed.predict([text], **options)[0], texts[::4])) == together[::4]


def test_asking_for_probabilities_does_not_change_the_labels(indexed):
    texts = random_texts(100, seed=2)
    plain, calibrated = indexed.predict(texts, k=1), indexed.predict(texts, k=1, probabilities=True)
    assert [found.labels for found in plain] == [found.labels for found in calibrated]


def test_excluded_labels_make_room_for_the_next_best(indexed):
    (ranking,) = indexed.predict(["w1 w2"], k=203, exact=True)
    assert indexed.predict(["w1 w2"], exclude=ranking.labels[:200])[0].labels == ranking.labels[200:]


def test_only_ranks_the_listed_labels_exactly(indexed):
    (ranking,) = indexed.predict(["w1 w2"], k=6000)
    last = ranking.labels[-4:]
    (found,) = indexed.predict(["w1 w2"], only=[*reversed(last), last[1]], exclude=last[:1], k=5)
    assert (found.labels, found.scores) == (last[1:], ranking.scores[-3:])
    assert indexed.predict(["w1"], only=[], probabilities=True)[0].labels == []


def test_an_unknown_label_is_refused_unless_waived(identity):
    predictor = identity()
    with pytest.raises(UserError, match="exclude: the model has no label 'z'"):
        predictor.predict([[4, 3, 2, 1]], exclude=["z"])
    assert predictor.predict([[4, 3, 2, 1]], exclude=["z", "a"], ignore_unknown=True)[0].labels == ["b", "c", "d"]
    assert predictor.predict([[4, 3, 2, 1]], exclude=list("abcd"))[0].labels == []


def test_probabilities_ignore_restrictions_and_a_threshold_cuts_them(identity):
    predictor, row = identity(), [[4, 2, 1, -9]]
    expected = 1 / (1 + np.exp([-1, 1, 2]))  # The sample calibration: sigmoid(score − mean of the best two).
    assert predictor.predict(row, probabilities=True)[0].probabilities == pytest.approx(expected)
    assert predictor.predict(row, only=["c"], probabilities=True)[0].probabilities == pytest.approx(expected[2:])
    assert [predictor.predict(row, threshold=cut)[0].labels for cut in (0.2, 0.5, 0.9)] == [["a", "b"], ["a"], []]
    with pytest.raises(UserError, match="without validation rows"):
        identity(calibration=None).predict(row, threshold=0.5)


def test_the_l4_link_returns_the_embedded_set(identity):
    # L4 embeds a set T at k/(k + 1 − |T|) on its members.
    predictor = identity(loss={"name": "l4"})
    rows = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [1.5, 0, 1.5, 0], [0, 3, 3, 3], [0.5, 0, 0, 0]]) - 7
    found = predictor.predict(rows, variable_size=True)
    assert [prediction.labels for prediction in found] == [[], ["b"], ["a", "c"], ["b", "c", "d"], []]
    with pytest.raises(UserError, match="at its training k"):
        predictor.predict(rows, k=2, variable_size=True)
    with pytest.raises(UserError, match="loss=lk"):
        identity().predict(rows, variable_size=True)


@pytest.mark.parametrize(
    ("loss", "k", "note"),
    [
        ({"name": "lk"}, 2, "train with k=2, or use loss=lk_ranked and give"),
        ({"name": "lk"}, 3, None),
        ({"name": "lk"}, 4, None),  # All the labels are no choice at all.
        ({"name": "cross_entropy"}, 2, None),
        ({"name": "someone's own"}, 2, None),
        ({"name": "lk_ranked", "top1_weight": 0.5}, 1, None),
        ({"name": "lk_ranked", "top1_weight": 0.5}, 2, "train with k=2, or give place 2"),
        ({"name": "lk_ranked", "top1_weight": 0}, 1, "aimed at the top 3. A top 1"),
        ({"name": "lk_ranked", "top1_weight": 0.5, "rank_weights": [0, 1, 1]}, 2, None),
        ({"name": "lk_ranked", "top1_weight": 0.5, "rank_weights": [0, 1, 1]}, 1, "the top 2 and the top 3."),
    ],
)
def test_a_cutoff_that_the_loss_did_not_aim_at_is_noted_once(identity, caplog, loss, k, note):
    predictor = identity(loss=loss)
    for _ in range(2):
        assert len(predictor.predict([[1, 2, 3, 4]], k=k)[0].labels) == k
    assert caplog.text.count("not what it promises") == (note is not None)
    assert (note or "") in caplog.text


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"probabilities": True}])
def test_a_list_for_each_row_gives_the_answers_of_separate_calls(indexed, options):
    texts, rng = random_texts(40, seed=3), np.random.default_rng(0)
    rankings = [found.labels for found in indexed.predict(texts, k=30)]
    exclude = [ranking[: rng.integers(8)] for ranking in rankings]
    only = [rng.choice(ranking, rng.integers(12)) for ranking in rankings]
    for lists in ({"exclude": exclude}, {"only": only}, {"exclude": exclude, "only": only}):
        separate = [
            indexed.predict([text], **{name: rows[row] for name, rows in lists.items()}, **options)[0]
            for row, text in enumerate(texts)
        ]
        assert indexed.predict(texts, **lists, **options) == separate != indexed.predict(texts, **options)
        assert indexed.answer(indexed.encode(texts), indexed.query(**lists, **options)) == separate


def test_a_shared_list_combines_with_a_list_for_each_row(identity):
    predictor, rows = identity(), [[4, 3, 2, 1]] * 2
    found = predictor.predict(rows, exclude=[["a", "z"], ()], only=["a", "d"], ignore_unknown=True)
    assert [one.labels for one in found] == [["d"], ["a", "d"]]
    found = predictor.predict(rows, exclude=["a"], only=pd.Series([["a", "c"], {"b"}]))
    assert [one.labels for one in found] == [["c"], ["b"]]


@pytest.mark.parametrize("option", ["exclude", "only"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([["a"]], "1 lists for 2 rows"),
        ([["a"], [], []], "3 lists for 2 rows"),
        ([["a"], "b"], "in place of a label"),
        ([["a"], None], "in place of a label"),
        ([[["a"]], [["b"]]], "in place of a label"),
        ({0: ["a"], 1: ["b"]}, "got dict"),
        (pd.DataFrame({"seen": ["a", "b"]}), "got DataFrame"),
    ],
)
def test_unclear_lists_are_refused_even_if_unknown_labels_are_not(identity, option, labels, message):
    with pytest.raises(UserError, match=message):
        identity().predict([[4, 3, 2, 1]] * 2, ignore_unknown=True, **{option: labels})


def test_names_match_however_their_accents_and_spaces_were_typed(identity):
    predictor = identity(label_names=["th\u00e9", "cafe\u0301", "a ", "a"])
    typed = [" the\u0301\n", "caf\u00e9", "cafe\u0301 ", "a ", "a", " a", "the"]
    assert list(map(predictor.id_of, typed)) == [0, 1, 1, 2, 3, 3, None]
    assert predictor.predict([[4, 3, 2, 1]], k=1, exclude=typed[:2])[0].labels == ["a "]
    assert identity(label_names=None).id_of(" 2 ") == 2


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("tea", {}, "must be a list"),
        (None, {}, "must be a list"),
        (["tea", 3], {}, "row 1"),
        (["tea"], {"k": 0}, "k must be"),
        (["tea"], {"k": 2.5}, "k must be"),
        (["tea"], {"threshold": 50}, "between 0 and 1"),
        (["tea"], {"threshold": float("nan")}, "between 0 and 1"),
        (["tea"], {"exclude": "tea"}, "must be a list"),
    ],
)
def test_mistakes_get_a_message(kitchen, inputs, options, message):
    with pytest.raises(UserError, match=message):
        kitchen.predict(inputs, **options)


def test_a_row_that_would_overflow_its_scores_is_named(identity):
    with pytest.raises(UserError, match="row 300: "):
        identity().predict([[1, 0, 0, 0]] * 300 + [[3e38] * 4])


def test_predicting_imports_no_training_library(indexed_dir):
    code = (
        "import sys; from topk_train import Predictor; assert Predictor.load(sys.argv[1]).predict(['w1'])[0].labels;"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code, indexed_dir], capture_output=True, text=True, check=True)
    assert not {"pytorch_lightning", "lightning", "hydra", "omegaconf", "wandb"} & set(modules.stdout.split())
