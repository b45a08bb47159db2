import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.inference.sample_models import random_texts, save_identity_model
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


@pytest.mark.parametrize(("loss", "k", "notes"), [("lk", 2, 1), ("lk", 3, 0), ("cross_entropy", 2, 0)])
def test_another_k_is_noted_once(identity, caplog, loss, k, notes):
    predictor = identity(loss={"name": loss})
    for _ in range(2):
        assert len(predictor.predict([[1, 2, 3, 4]], k=k)[0].labels) == k
    assert caplog.text.count("not what it promises") == notes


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
