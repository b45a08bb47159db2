"""Evidence from single features that point to a label: most training rows with the feature have the label."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import keep_entries
from topk_train.models.reranking.loops import loop
from topk_train.models.reranking.row_sums import likeliest_labels
from topk_train.models.reranking.source import Findings, RowContent, Source
from topk_train.models.reranking.sparse_search import UNIT, values_of
from topk_train.models.reranking.stored_rows import StoredRows
from topk_train.ragged import Ragged

LABELS_PER_FEATURE = 16


@dataclass(frozen=True)
class Cues(Source):
    """For each feature, the labels with the largest shares of its rows. It proposes no labels."""

    kind: ClassVar[str] = "cues"
    columns: ClassVar[tuple[str, ...]] = ("largest_share", "largest_weighted_share", "mean_share")
    holds_rows: ClassVar[bool] = True  # A feature of one row names that row's labels.

    cues: Ragged  # A weight is the root of a share, in int8.
    num_labels: np.ndarray  # One number.

    @classmethod
    def build(cls, dataset: Dataset) -> Self | None:
        if (stored := StoredRows.of(dataset)) is None:
            return None
        bags = keep_entries(stored.bags, values_of(stored.bags) > 0)
        labels = likeliest_labels(bags, dataset.num_features, stored.labels, dataset.num_labels, LABELS_PER_FEATURE)
        return cls(labels, np.array([dataset.num_labels]))

    def look_up(self, rows: RowContent) -> Findings:
        bags, cues = rows.queries, self.cues

        def evidence(labels: np.ndarray) -> np.ndarray:
            arrays = (bags.offsets, bags.ids, bags.values, cues.offsets, cues.ids, cues.values)
            return np.sqrt(_shares(labels, *arrays, scratch=int(self.num_labels[0])))

        return Findings(np.empty((len(rows), 0), np.int64), evidence)


@loop
def _shares(
    labels: np.ndarray,
    offsets: np.ndarray,
    features: np.ndarray,
    weights: np.ndarray,
    cue_offsets: np.ndarray,
    cue_labels: np.ndarray,
    roots: np.ndarray,
    slot_of: np.ndarray,
) -> np.ndarray:
    shares = np.zeros((len(labels), labels.shape[1], 3))
    for row in range(len(labels)):
        for slot, label in enumerate(labels[row]):
            slot_of[max(label, 0)] += (slot + 1) * (label >= 0)
        for entry in range(offsets[row], offsets[row + 1]):
            feature, weight = features[entry], np.int64(weights[entry]) / UNIT
            for cue in range(cue_offsets[feature], cue_offsets[feature + 1] if weight > 0 else 0):
                slot = slot_of[cue_labels[cue]] - 1
                if slot >= 0:
                    share = np.int64(roots[cue]) ** 2 / UNIT**2
                    shares[row, slot, 0] = max(shares[row, slot, 0], share)
                    shares[row, slot, 1] = max(shares[row, slot, 1], weight * share)
                    shares[row, slot, 2] += weight * weight * share
        for label in labels[row]:
            slot_of[max(label, 0)] = 0
    return shares


SOURCE = Cues
