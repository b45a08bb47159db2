"""Evidence from the cosine of a row with the mean of each label's training rows."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import join_rows
from topk_train.models.reranking.source import Findings, RowContent, Source
from topk_train.models.reranking.sparse_search import (
    from_matrix,
    keep_largest,
    row_sums,
    to_matrix,
    unit_rows,
    values_in_rows,
    values_of,
)
from topk_train.ragged import Ragged

FEATURES_PER_LABEL = 64
LABELS_PER_PASS = 4096  # Bounds the memory of the means before they are cut to size.


@dataclass(frozen=True)
class Centroids(Source):
    """The heaviest features of each label's mean row. It proposes no labels."""

    kind: ClassVar[str] = "centroids"
    columns: ClassVar[tuple[str, ...]] = ("cosine", "share_present")
    holds_rows: ClassVar[bool] = True  # The mean of a label with one row is that row.

    centroids: Ragged
    num_features: np.ndarray  # One number.

    @classmethod
    def build(cls, dataset: Dataset) -> Self | None:
        bags = dataset.train.features.bags
        if bags is None or bags.values is None:
            return None
        features = to_matrix(unit_rows(bags), dataset.num_features)
        rows_of_label = to_matrix(dataset.train.labels, dataset.num_labels).T.tocsr()
        sums = (
            from_matrix(rows_of_label[start : start + LABELS_PER_PASS] @ features)
            for start in range(0, dataset.num_labels, LABELS_PER_PASS)
        )
        centroids = join_rows([unit_rows(keep_largest(part, FEATURES_PER_LABEL)) for part in sums])
        return cls(centroids, np.array([dataset.num_features]))

    def look_up(self, rows: RowContent) -> Findings:
        assert rows.bags is not None
        bags = unit_rows(rows.bags)

        def evidence(asked_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
            centroids = self.centroids.take(labels)
            weights = values_of(centroids)
            in_row = values_in_rows(bags, asked_rows, centroids, int(self.num_features[0]))
            cosines = row_sums(centroids, weights * in_row)
            return np.column_stack([cosines, row_sums(centroids, weights * weights * (in_row != 0))])

        return Findings(np.empty((len(bags), 0), np.int64), evidence)


SOURCE = Centroids
