"""Search by inverted index, with work for a query that is bounded whatever the number of items."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from topk_train.data.rows import keep_entries
from topk_train.ragged import Ragged

if TYPE_CHECKING:
    from scipy.sparse import csr_array

POSTING = np.dtype([("product", "<f4"), ("item", "<i4")])


def values_of(rows: Ragged) -> np.ndarray:
    return np.ones(len(rows.ids), np.float32) if rows.values is None else rows.values


def to_matrix(rows: Ragged, width: int) -> "csr_array":
    from scipy.sparse import csr_array

    # With 64-bit offsets, scipy would copy the ids to 64 bits too.
    offsets = rows.offsets.astype(np.int32) if len(rows.ids) < 2**31 else rows.offsets
    return csr_array((values_of(rows).astype(np.float32, copy=False), rows.ids, offsets), shape=(len(rows), width))


def from_matrix(matrix: "csr_array") -> Ragged:
    return Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data)


def unit_rows(rows: Ragged) -> Ragged:
    """Each row scaled to length 1."""
    values, lengths = values_of(rows), rows.lengths
    norms = np.ones(len(rows))
    norms[lengths > 0] = np.sqrt(np.add.reduceat(np.square(values, dtype=np.float64), rows.offsets[:-1][lengths > 0]))
    return Ragged(rows.offsets, rows.ids, values / np.repeat(norms.clip(1e-30, 1e38).astype(np.float32), lengths))


def keep_largest(rows: Ragged, count: int) -> Ragged:
    """At most `count` entries of each row: those largest in magnitude, in their old order."""
    values, keep = values_of(rows), np.repeat(rows.lengths <= count, rows.lengths)
    for row in np.flatnonzero(rows.lengths > count).tolist():
        start, stop = rows.offsets[row : row + 2]
        keep[start + np.argpartition(np.abs(values[start:stop]), -count)[-count:]] = True
    return keep_entries(rows, keep)


def best_of_each(
    rows: Iterable[tuple[np.ndarray, np.ndarray]], num_rows: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The largest positive entries of rows that are given as their ids and their values.

    Returns:
        Ids and values, each of shape (num_rows, count), best first, and padded with -1 and with 0.

    Example:
        >>> ids, values = best_of_each([(np.array([7, 8, 9]), np.array([1, -1, 2]))], 1, 3)
        >>> ids.tolist(), values.tolist()
        ([[9, 7, -1]], [[2.0, 1.0, 0.0]])
    """
    best_ids, best_values = np.full((num_rows, count), -1, np.int64), np.zeros((num_rows, count), np.float32)
    for row, (ids, values) in enumerate(rows):
        # Ties go to the earliest entry, so that the answer is the same on every CPU.
        least = np.partition(values, -count)[-count] if len(values) > count else 0
        places = (values >= least if least > 0 else values > 0).nonzero()[0]
        places = places[(-values[places]).argsort(kind="stable")[:count]]
        best_ids[row, : len(places)], best_values[row, : len(places)] = ids[places], values[places]
    return best_ids, best_values


def values_in_rows(rows: Ragged, asked_rows: np.ndarray, asked: Ragged, width: int) -> np.ndarray:
    """For each entry of `asked`, the value that its id has in a row of `rows`, or 0.

    Args:
        rows: Rows with distinct ids under `width`.
        asked_rows: For each row of `asked`, the row of `rows` to look in. Ascending.
        asked: The ids to look for.
        width: The range of the ids.
    """
    bounds = asked.offsets[np.searchsorted(asked_rows, np.arange(len(rows) + 1))].tolist()
    values, found = values_of(rows), np.empty(len(asked.ids), np.float32)
    dense_row = np.zeros(width, np.float32)
    for (start, stop), (first, last) in zip(pairwise(rows.offsets.tolist()), pairwise(bounds), strict=True):
        dense_row[rows.ids[start:stop]] = values[start:stop]
        found[first:last] = dense_row.take(asked.ids[first:last])
        dense_row[rows.ids[start:stop]] = 0
    return found


def row_sums(rows: Ragged, values: np.ndarray) -> np.ndarray:
    """The sum over each row of `values`, which has a number for every entry."""
    sums, is_filled = np.zeros(len(rows), np.float32), rows.lengths > 0
    sums[is_filled] = np.add.reduceat(values, rows.offsets[:-1][is_filled])
    return sums


@dataclass(frozen=True)
class InvertedIndex:
    """For each term, the items in which it weighs most.

    Example:
        >>> items = Ragged.from_lists([[0, 1], [1, 2], [3]])
        >>> index = InvertedIndex.build(items, num_terms=4, max_postings=10)
        >>> index.search(Ragged.from_lists([[1, 2]]), count=3, budget=100)[0].tolist()
        [[1, 0, -1]]
    """

    postings: Ragged

    @classmethod
    def build(cls, items: Ragged, num_terms: int, max_postings: int) -> Self:
        """Index `items`, which are rows of weighted terms. A term keeps its `max_postings` heaviest items."""
        return cls(keep_largest(from_matrix(to_matrix(items, num_terms).T.tocsr()), max_postings))

    def search(self, queries: Ragged, count: int, budget: int) -> tuple[np.ndarray, np.ndarray]:
        """The `count` items with the largest inner products, and those products, as `best_of_each` gives them.

        A query reads at most `budget` postings. Until that bound or `max_postings` cuts in, the search is exact.
        """
        weights = values_of(queries).astype(np.float32, copy=False)
        spans = pairwise(queries.offsets.tolist())
        products = (self._products(queries.ids[start:stop], weights[start:stop], budget) for start, stop in spans)
        return best_of_each(products, len(queries), count)

    def _products(self, terms: np.ndarray, weights: np.ndarray, budget: int) -> tuple[np.ndarray, np.ndarray]:
        """The items that share a term with one query, ascending, and their inner products with it."""
        starts = self.postings.offsets[terms]
        costs = self.postings.offsets[terms + 1] - starts
        if costs.sum() > budget:  # The terms that give the most weight for their postings are read first.
            order = np.argsort(costs / np.maximum(weights * weights, 1e-20), kind="stable")
            order = order[costs[order].cumsum() <= budget]
            starts, costs, weights = starts[order], costs[order], weights[order]
        places = (starts + costs - costs.cumsum()).repeat(costs)
        if len(places) == 0:
            return places, weights[:0]
        places += np.arange(len(places))

        # Each posting becomes one 64-bit number, with its item in the high half, so that one plain sort groups them.
        # Unlike a sparse product, that needs no accumulator with a place for every item.
        packed = np.empty(len(places), POSTING)
        packed["item"] = self.postings.ids.take(places)
        packed["product"] = values_of(self.postings).take(places) * weights.repeat(costs)
        packed.view("<i8").sort()
        items = packed["item"]
        is_first = np.ones(len(items), bool)
        np.not_equal(items[1:], items[:-1], out=is_first[1:])
        return items[is_first], np.bincount(is_first.cumsum(), packed["product"])[1:]
