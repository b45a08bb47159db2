"""Evidence from how often a label stands beside the first stage's best labels in the training rows."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import keep_entries, row_of_each
from topk_train.models.reranking.loops import loop
from topk_train.models.reranking.row_sums import likeliest_labels
from topk_train.models.reranking.source import Findings, RowContent, Source
from topk_train.models.reranking.sparse_search import UNIT
from topk_train.models.reranking.stored_rows import spread_places
from topk_train.ragged import Ragged

COMPANIONS_PER_LABEL = 32
LEADERS = 5  # The first stage's best labels whose companions count. The j-th weighs 1 / j.


@dataclass(frozen=True)
class Companions(Source):
    """For each label, the labels that most often share its rows. It proposes none."""

    kind: ClassVar[str] = "companions"
    columns: ClassVar[tuple[str, ...]] = ("beside_the_best", "beside_the_leaders")

    companions: Ragged  # A weight is the root of the share of the label's rows, in int8.

    @classmethod
    def build(cls, dataset: Dataset) -> Self | None:
        return cls._of(dataset) if len(dataset.train.labels.ids) > len(dataset.train) else None

    def for_fold(self, fold: Dataset) -> Self:
        return self._of(fold)

    @classmethod
    def _of(cls, dataset: Dataset) -> Self:
        labels, count = dataset.train.labels.take(spread_places(len(dataset.train))), dataset.num_labels
        shares = likeliest_labels(labels, count, labels, count, COMPANIONS_PER_LABEL + 1)
        return cls(keep_entries(shares, shares.ids != row_of_each(shares)))

    def look_up(self, rows: RowContent) -> Findings:
        table = self.companions

        def evidence(labels: np.ndarray) -> np.ndarray:
            return np.sqrt(_shares(labels, table.offsets, table.ids, table.values, scratch=len(table)))

        return Findings(np.empty((len(rows), 0), np.int64), evidence)


@loop
def _shares(
    labels: np.ndarray, offsets: np.ndarray, companions: np.ndarray, roots: np.ndarray, slot_of: np.ndarray
) -> np.ndarray:
    shares = np.zeros((len(labels), labels.shape[1], 2))
    for row in range(len(labels)):
        for slot, label in enumerate(labels[row]):
            slot_of[max(label, 0)] += (slot + 1) * (label >= 0)
        for rank, leader in enumerate(labels[row, :LEADERS]):
            for entry in range(offsets[leader], offsets[leader + 1] if leader >= 0 else 0):
                slot, root = slot_of[companions[entry]] - 1, np.int64(roots[entry]) / UNIT
                if slot >= 0:
                    shares[row, slot, 0] += root * root * (rank == 0)
                    shares[row, slot, 1] += root * root / (rank + 1)
        for label in labels[row]:
            slot_of[max(label, 0)] = 0
    return shares


SOURCE = Companions
