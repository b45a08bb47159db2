import tracemalloc

import numpy as np
import pytest

from topk_train.metrics import LabelMetrics
from topk_train.ragged import Ragged


def measure(k, label_counts, rankings, truths):
    metrics = LabelMetrics(k, np.asarray(label_counts))
    metrics.update(np.array(rankings), Ragged.from_lists(truths))
    return metrics


@pytest.mark.parametrize("k", [1, 2])
def test_labels_that_were_only_shown_stay_out_of_the_macro_average(k):
    assert measure(k, [1] * 6, [[4, 1], [2, 0]], [[4], [5]]).compute()[f"macro_r@{k}"] == 0.5


def test_memory_is_linear_in_the_labels():
    labels = 800_000
    counts = np.ones(labels, np.int64)
    tracemalloc.start()
    metrics = measure(1, counts, [[0], [labels - 1]], [[0], [5]])
    results, buckets = metrics.compute(), metrics.buckets()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert results["coverage@1"] == buckets[0]["recall"] == 0.5
    assert peak < 64 * labels


def test_counts_by_label_and_by_bucket():
    metrics = measure(2, [0, 3, 4, 5000, 1], [[3, 1], [3, -1], [3, 2]], [[1, 0], [3, 7], [8]])
    columns = metrics.per_label()
    assert columns["id"].tolist() == [0, 1, 2, 3]
    assert columns["precision"].tolist() == [0, 1, 0, 1 / 3]
    assert columns["f1"].tolist() == [0, 1, 0, 0.5]
    assert [(b["train_rows"], b["labels"], b["true"], b["shown"], b["hits"]) for b in metrics.buckets()] == [
        ("unknown", 0, 2, 0, 0),
        ("0", 1, 1, 0, 0),
        ("2-4", 2, 1, 2, 1),
        ("1000+", 1, 1, 3, 1),
    ]
    assert metrics.compute()["shown_share@2"] == 3 / 5
