"""Evidence from the training rows that are nearest to a row, by the cosine of their features."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import row_of_each
from topk_train.models.reranking.source import Findings, RowContent, Source
from topk_train.models.reranking.sparse_search import InvertedIndex, best_of_each, unit_rows
from topk_train.ragged import Ragged

NEIGHBOURS = 40
PROPOSED_LABELS = 24
MAX_POSTINGS = 1000  # For a feature. One that is in more rows says little about which of them is nearest.
POSTINGS_PER_QUERY = 8000
VOTE_COLUMNS = ("broad_vote", "sharp_vote", "nearest_cosine", "nearest_rank", "cosine_sum", "shared_vote")


def count_votes(neighbours: np.ndarray, cosines: np.ndarray, row_labels: Ragged) -> Findings:
    """Let each row's neighbours vote for their labels.

    Args:
        neighbours: Training rows, shape (rows, n), nearest first and padded with -1.
        cosines: Their similarities, of the same shape.
        row_labels: The labels of every training row.

    Returns:
        The labels with the most votes, and evidence with the columns `VOTE_COLUMNS`.
    """
    rows, ranks = np.nonzero(neighbours >= 0)
    labels = row_labels.take(neighbours[rows, ranks])
    voter = row_of_each(labels)
    rows, ranks = rows[voter], ranks[voter]
    pairs, nearest, pair_of_vote = np.unique(rows << 32 | labels.ids, return_index=True, return_inverse=True)
    relative = cosines / cosines[:, :1].clip(1e-12)

    def share_of_votes(sharpness: int, divisor: np.ndarray | int = 1) -> np.ndarray:
        weights = relative**sharpness
        weights /= weights.sum(axis=1, keepdims=True).clip(1e-12)
        return np.bincount(pair_of_vote, weights[rows, ranks] / divisor, len(pairs))

    proposing_vote = share_of_votes(4, labels.lengths[voter])
    table = np.zeros((len(pairs) + 1, len(VOTE_COLUMNS)), np.float32)  # The last row is for labels without a vote.
    table[:-1, 0] = np.sqrt(share_of_votes(2))
    table[:-1, 1] = np.sqrt(share_of_votes(8))
    table[:-1, 2] = cosines[rows[nearest], ranks[nearest]]
    table[:-1, 3] = 1 / np.sqrt(1 + ranks[nearest])
    table[:-1, 4] = np.log1p(np.bincount(pair_of_vote, cosines[rows, ranks], len(pairs)))
    table[:-1, 5] = np.sqrt(proposing_vote)

    def evidence(asked_rows: np.ndarray, asked_labels: np.ndarray) -> np.ndarray:
        asked = asked_rows << 32 | asked_labels
        places = np.searchsorted(pairs, asked)
        return table[np.where(np.append(pairs, -1)[places] == asked, places, -1)]

    spans = pairwise(np.searchsorted(pairs, np.arange(len(neighbours) + 1) << 32).tolist())
    votes = ((pairs[start:stop] & 0xFFFFFFFF, proposing_vote[start:stop]) for start, stop in spans)
    return Findings(best_of_each(votes, len(neighbours), PROPOSED_LABELS)[0], evidence)


@dataclass(frozen=True)
class Neighbours(Source):
    """An inverted index of the training rows' features, and those rows' labels."""

    kind: ClassVar[str] = "neighbours"
    columns: ClassVar[tuple[str, ...]] = VOTE_COLUMNS
    holds_rows: ClassVar[bool] = True

    index: InvertedIndex
    row_labels: Ragged

    @classmethod
    def build(cls, dataset: Dataset) -> Self | None:
        bags = dataset.train.features.bags
        if bags is None or bags.values is None:  # Bags without weights are a transformer's tokens.
            return None
        return cls(InvertedIndex.build(unit_rows(bags), dataset.num_features, MAX_POSTINGS), dataset.train.labels)

    def look_up(self, rows: RowContent) -> Findings:
        assert rows.bags is not None
        nearest = self.index.search(unit_rows(rows.bags), NEIGHBOURS, POSTINGS_PER_QUERY)
        return count_votes(*nearest, self.row_labels)


SOURCE = Neighbours
