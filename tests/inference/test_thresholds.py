"""Precision against recall, and the check of calibration, against scikit-learn and plain counting."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from topk_train.errors import UserError
from topk_train.inference.thresholds import ThresholdMetrics


def counted(probabilities, hits, never_shown=0):
    metrics = ThresholdMetrics()
    for part, missed in ((slice(100), never_shown), (slice(100, None), 0)):
        metrics.update(probabilities[part], hits[part], rows=50, true_labels=hits[part].sum() + missed)
    return metrics


def test_each_point_is_what_dropping_the_labels_under_its_threshold_gives():
    rng = np.random.default_rng(0)
    probabilities = np.append(rng.random(300).round(2), [0, 1])  # Many lie exactly on a threshold.
    hits = rng.random(302) < probabilities
    metrics = counted(probabilities, hits, never_shown=20)
    for point in metrics.curve()[::70]:
        kept = np.append(probabilities >= point.threshold, [False] * 20)
        expected = precision_recall_fscore_support(np.append(hits, [True] * 20), kept, average="binary")[:3]
        assert point[1:] == pytest.approx((*expected, kept.sum() / 100))
    chosen = metrics.for_precision(0.8)
    assert chosen.precision >= 0.8 > max(point.precision for point in metrics.curve() if point < chosen)


def test_a_precision_out_of_reach_is_refused_with_the_best():
    metrics = counted(np.full(200, 0.5), np.arange(200) % 4 == 0)
    with pytest.raises(UserError, match=r"the most is 0\.250"):
        metrics.for_precision(0.3)
    assert metrics.at(0.9).recall == 0


def test_the_calibration_error_tells_right_probabilities_from_wrong_ones():
    rng = np.random.default_rng(0)
    probabilities = rng.random(20000)
    assert counted(probabilities, rng.random(20000) < probabilities).calibration_error() < 0.015
    assert counted(probabilities, rng.random(20000) < probabilities / 2).calibration_error() == pytest.approx(
        0.25, 0.05
    )
