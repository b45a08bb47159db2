"""Evidence from the training rows that are nearest to a row, by the cosine of their features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.row_ids import RowIds
from topk_train.models.reranking.loops import loop
from topk_train.models.reranking.source import Findings, Reasons, RowContent, Source
from topk_train.models.reranking.sparse_search import (
    UNIT,
    InvertedIndex,
    best_of_each,
    places_in_rows,
    transposed,
    values_of,
)
from topk_train.models.reranking.stored_rows import StoredRows
from topk_train.ragged import Ragged

NEIGHBOURS = 64
PROPOSED_LABELS = 20
POSTINGS_PER_QUERY = 4096
SHOWN_ROWS = 3  # For a label, in its reasons.
VOTE_COLUMNS = ("broad_vote", "sharp_vote", "shared_vote", "nearest_cosine", "nearest_rank", "cosine_sum")


def count_votes(neighbours: np.ndarray, cosines: np.ndarray, row_labels: Ragged, num_labels: int) -> Findings:
    """Let each row's neighbours vote for their labels.

    Args:
        neighbours: Training rows, shape (rows, n), nearest first and padded with -1.
        cosines: Their similarities, of the same shape.
        row_labels: The labels of every training row.
        num_labels: The range of those labels.

    Returns:
        The labels with the most votes, and evidence with the columns `VOTE_COLUMNS`.
    """
    offsets, labels, votes = _votes(neighbours, cosines, row_labels.offsets, row_labels.ids, scratch=num_labels)

    def evidence(asked: np.ndarray) -> np.ndarray:
        return votes.take(places_in_rows(offsets, labels, asked, scratch=num_labels), axis=0)

    shared_votes = votes[:, VOTE_COLUMNS.index("shared_vote")].copy()
    return Findings(best_of_each(offsets, labels, shared_votes, PROPOSED_LABELS), evidence)


@loop
def _votes(
    neighbours: np.ndarray, cosines: np.ndarray, label_offsets: np.ndarray, labels: np.ndarray, place_of: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each row's distinct labels and their `VOTE_COLUMNS`. One more line, of zeros, is for labels without a vote."""
    room = 1
    for neighbour in neighbours.ravel():
        room += label_offsets[neighbour + 1] - label_offsets[neighbour] if neighbour >= 0 else 0
    offsets, voted, size = np.zeros(len(neighbours) + 1, np.int64), np.empty(room, np.int32), 0
    votes = np.zeros((room, 6))
    for row in range(len(neighbours)):
        all_broad = all_sharp = all_shared = 0.0
        for rank in range(neighbours.shape[1]):
            neighbour, cosine = neighbours[row, rank], cosines[row, rank]
            if neighbour < 0:
                break
            # A vote's weight is the cosine, relative to the nearest one's, to the power 2, 4 or 8.
            broad = cosine * cosine / (cosines[row, 0] * cosines[row, 0])
            shared = broad * broad
            all_broad, all_sharp, all_shared = all_broad + broad, all_sharp + shared * shared, all_shared + shared
            own_labels = labels[label_offsets[neighbour] : label_offsets[neighbour + 1]]
            for label in own_labels:
                if place_of[label] == 0:
                    voted[size], votes[size, 3], votes[size, 4] = label, cosine, 1 / math.sqrt(1 + rank)
                    size += 1
                    place_of[label] = size
                place = place_of[label] - 1
                votes[place, 0] += broad
                votes[place, 1] += shared * shared
                votes[place, 2] += shared / len(own_labels)
                votes[place, 5] += cosine
        for place in range(offsets[row], size):
            place_of[voted[place]] = 0
            for column, total in ((0, all_broad), (1, all_sharp), (2, all_shared), (5, 1.0)):
                votes[place, column] = math.sqrt(votes[place, column] / total)
        offsets[row + 1] = size
    return offsets, voted[:size], votes[: size + 1]


@dataclass(frozen=True)
class Neighbours(Source):
    """An inverted index of the training rows' heaviest features, and those rows' labels."""

    kind: ClassVar[str] = "neighbours"
    columns: ClassVar[tuple[str, ...]] = VOTE_COLUMNS
    holds_rows: ClassVar[bool] = True

    index: InvertedIndex
    row_labels: Ragged
    num_labels: np.ndarray  # One number.
    id_offsets: np.ndarray  # The rows' own ids, in the form of `RowIds`.
    id_bytes: np.ndarray

    @classmethod
    def build(cls, dataset: Dataset) -> Self | None:
        if (stored := StoredRows.of(dataset)) is None:
            return None
        index, ids = InvertedIndex.build(stored.bags, dataset.num_features), RowIds.at(dataset.train.ids, stored.places)
        return cls(index, stored.labels, np.array([dataset.num_labels]), ids.offsets, ids.data)

    def stored_split(self) -> Split:
        """The rows that it holds: their heaviest features, of length about 1, their labels and their ids."""
        rows = transposed(self.index.postings, len(self.row_labels))
        bags = Ragged(rows.offsets, rows.ids, values_of(rows) / np.float32(UNIT))
        return Split(Features(bags), self.row_labels, ids=list(RowIds(self.id_offsets, self.id_bytes)))

    def look_up(self, rows: RowContent) -> Findings:
        nearest = self.index.search(rows.queries, NEIGHBOURS, POSTINGS_PER_QUERY)
        return count_votes(*nearest, self.row_labels, int(self.num_labels[0]))

    def reasons(self, rows: RowContent, labels: np.ndarray, model_texts: Sequence[str] | None) -> Reasons:
        nearest, cosines = self.index.search(rows.queries, NEIGHBOURS, POSTINGS_PER_QUERY)
        own_ids = RowIds(self.id_offsets, self.id_bytes)
        for row, row_labels in enumerate(labels.tolist()):
            similar: dict[int, list[dict[str, object]]] = {label: [] for label in row_labels}
            for neighbour, cosine in zip(nearest[row].tolist(), cosines[row].tolist(), strict=True):
                for label in similar.keys() & (self.row_labels.row(neighbour).tolist() if neighbour >= 0 else ()):
                    similar[label].append({"id": own_ids[neighbour], "similarity": round(min(cosine, 1), 3)})
            for place, label in enumerate(row_labels):
                yield row, place, {"similar_rows": similar[label][:SHOWN_ROWS]}


SOURCE = Neighbours
