import numpy as np
import pytest

from topk_train.inference.calibration import fit_calibration


def softmax_world(seed, rows=4000):
    """The top 5 of 30 scores, shifted by row, with the true label drawn from their softmax."""
    rng = np.random.default_rng(seed)
    scores = -np.sort(-2 * rng.standard_normal((rows, 30)))
    true = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    return scores[:, :5] + 100 * rng.standard_normal((rows, 1)), np.arange(5) == true[:, None]


def test_probabilities_match_hit_rates_on_new_rows():
    calibration = fit_calibration(*softmax_world(0))
    scores, hits = softmax_world(1)
    probabilities = calibration.probabilities(scores, scores)
    for low, high in [(0, 0.1), (0.1, 0.3), (0.3, 0.6), (0.6, 1)]:
        inside = (low <= probabilities) & (probabilities < high)
        assert inside.sum() > 300
        assert hits[inside].mean() == pytest.approx(probabilities[inside].mean(), abs=0.04)
    assert (np.diff(probabilities) <= 0).all()
    assert calibration.probabilities(scores + 50, scores + 50) == pytest.approx(probabilities)


@pytest.mark.parametrize("hit", [True, False])
@pytest.mark.parametrize("scores", [[[2.0, 1.0]], [[0.0, 0.0]], [[3.0]], [[1.0, 0.0, -np.inf]], [[1e30, -1e30]]])
def test_one_row_gives_a_modest_probability(scores, hit):
    scores = np.array(scores)
    probability = fit_calibration(scores, np.full(scores.shape, hit)).probabilities(scores[:, :1], scores)[0, 0]
    assert 0.2 < probability < 0.8
    assert (probability > 0.5) == hit


def test_no_rows_is_recorded():
    assert fit_calibration(np.empty((0, 5)), np.empty((0, 5), bool)).rows == 0
