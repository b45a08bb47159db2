"""Metrics by label: macro averages, coverage, and totals for groups of rare and of frequent labels."""

from itertools import pairwise
from typing import Any

import numpy as np

from topk_train.metrics.hits import find_hits
from topk_train.ragged import Ragged

BUCKET_STARTS = (0, 1, 2, 5, 20, 100, 1000)  # A label's number of training rows decides its bucket.


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1)


class LabelMetrics:
    """Counts for each label how often it is true, shown in the top k, and both.

    `sums` is (3, labels + 1); its last column pools the true labels that the model cannot know. To combine ranks, add
    up their `sums` and assign the total back.

    Args:
        k: The number of labels shown.
        label_counts: Each label's number of training rows, shape (labels,).

    >>> metrics = LabelMetrics(k=1, label_counts=np.array([9, 1]))
    >>> metrics.update(np.array([[0], [0]]), Ragged.from_lists([[0], [1]]))
    >>> metrics.compute()["macro_r@1"]
    0.5
    """

    def __init__(self, k: int, label_counts: np.ndarray) -> None:
        self.k = k
        self.label_counts = np.asarray(label_counts)
        self.sums = np.zeros((3, len(label_counts) + 1))

    def update(self, top_ids: np.ndarray, truth: Ragged) -> None:
        """Add a batch. `top_ids` has shape (rows, width), best first, with -1 for no label."""
        top_ids = np.asarray(top_ids)[:, : self.k]
        true, shown, hit = self.sums
        np.add.at(hit, top_ids[find_hits(top_ids, truth)], 1.0)
        np.add.at(shown, top_ids[top_ids >= 0], 1.0)
        np.add.at(true, np.minimum(truth.ids, len(self.label_counts)), 1.0)

    def per_label(self) -> dict[str, np.ndarray]:
        """Return columns of counts and metrics, with an entry for each label that was true or shown, in id order."""
        ids = np.flatnonzero(self.sums[0, :-1] + self.sums[1, :-1])
        true, shown, hits = self.sums[:, ids].astype(np.int64)
        return {
            "id": ids,
            "train_rows": self.label_counts[ids],
            "true": true,
            "shown": shown,
            "hits": hits,
            "precision": _ratio(hits, shown),
            "recall": _ratio(hits, true),
            "f1": _ratio(2 * hits, true + shown),
        }

    def compute(self) -> dict[str, float]:
        """Return the macro averages over the labels that are true in some row, and the share of labels ever shown."""
        columns = self.per_label()
        present = columns["true"] > 0

        def mean(values: np.ndarray) -> float:
            return float(values[present].mean()) if present.any() else 0.0

        return {
            f"macro_p@{self.k}": mean(columns["precision"]),
            f"macro_r@{self.k}": mean(columns["recall"]),
            f"macro_f1@{self.k}": mean(columns["f1"]),
            f"coverage@{self.k}": mean(columns["hits"] > 0),
            f"shown_share@{self.k}": np.count_nonzero(columns["shown"]) / len(self.label_counts),
        }

    def buckets(self) -> list[dict[str, Any]]:
        """Return totals for labels grouped by their training rows, rarest first, without the groups that are empty."""
        groups = [("unknown", 0, self.sums[:, -1])]
        for start, stop in pairwise((*BUCKET_STARTS, np.inf)):
            name = f"{start}+" if stop == np.inf else str(start) if stop == start + 1 else f"{start}-{stop - 1}"
            members = (start <= self.label_counts) & (self.label_counts < stop)
            groups.append((name, int(members.sum()), self.sums[:, :-1].sum(axis=1, where=members)))
        return [
            {
                "train_rows": name,
                "labels": labels,
                "true": int(true),
                "shown": int(shown),
                "hits": int(hits),
                "precision": float(_ratio(hits, shown)),
                "recall": float(_ratio(hits, true)),
            }
            for name, labels, (true, shown, hits) in groups
            if true or shown
        ]
