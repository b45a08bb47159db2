"""Evidence from the cosine of a row with the mean of each label's training rows."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.models.reranking.loops import loop
from topk_train.models.reranking.row_sums import mean_rows
from topk_train.models.reranking.source import Findings, RowContent, Source
from topk_train.models.reranking.sparse_search import UNIT
from topk_train.models.reranking.stored_rows import StoredRows
from topk_train.ragged import Ragged

FEATURES_PER_LABEL = 128


@dataclass(frozen=True)
class Centroids(Source):
    """The heaviest features of each label's mean row. It proposes no labels."""

    kind: ClassVar[str] = "centroids"
    columns: ClassVar[tuple[str, ...]] = ("cosine", "share_present")
    holds_rows: ClassVar[bool] = True  # The mean of a label with one row is that row.

    centroids: Ragged  # With int8 weights.
    num_features: np.ndarray  # One number.

    @classmethod
    def build(cls, dataset: Dataset) -> Self | None:
        if (stored := StoredRows.of(dataset)) is None:
            return None
        means = mean_rows(stored.labels, dataset.num_labels, stored.bags, dataset.num_features, FEATURES_PER_LABEL)
        return cls(means, np.array([dataset.num_features]))

    def look_up(self, rows: RowContent) -> Findings:
        bags, means = rows.queries, self.centroids

        def evidence(labels: np.ndarray) -> np.ndarray:
            arrays = (bags.offsets, bags.ids, bags.values, means.offsets, means.ids, means.values)
            return _compare(labels, *arrays, scratch=int(self.num_features[0]))

        return Findings(np.empty((len(bags), 0), np.int64), evidence)


@loop
def _compare(
    labels: np.ndarray,
    offsets: np.ndarray,
    features: np.ndarray,
    weights: np.ndarray,
    mean_offsets: np.ndarray,
    mean_features: np.ndarray,
    mean_weights: np.ndarray,
    dense_row: np.ndarray,
) -> np.ndarray:
    evidence = np.zeros((len(labels), labels.shape[1], 2), np.float32)
    for row in range(len(labels)):
        for entry in range(offsets[row], offsets[row + 1]):
            dense_row[features[entry]] = weights[entry]
        for slot in range(labels.shape[1]):
            if labels[row, slot] >= 0:
                product = present = 0
                for entry in range(mean_offsets[labels[row, slot]], mean_offsets[labels[row, slot] + 1]):
                    weight, own_weight = np.int64(mean_weights[entry]), dense_row[np.uint32(mean_features[entry])]
                    product += weight * own_weight
                    present += weight * weight * (own_weight != 0)
                evidence[row, slot, 0], evidence[row, slot, 1] = product / UNIT**2, present / UNIT**2
        for entry in range(offsets[row], offsets[row + 1]):
            dense_row[features[entry]] = 0
    return evidence


SOURCE = Centroids
