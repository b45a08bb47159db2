"""Search by inverted index, with work for a query that is bounded whatever the number of items."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from topk_train.models.reranking.loops import helper, loop
from topk_train.ragged import Ragged

UNIT = 127  # A weight of 1, in the 8 bits that weights are kept in.
MAGNITUDES = 256  # How finely a row's entries are told apart, when its heaviest are chosen.


def values_of(rows: Ragged) -> np.ndarray:
    """The value of each entry, also where `rows` leaves out that all are 1."""
    return np.ones(len(rows.ids), np.float32) if rows.values is None else rows.values


def heaviest(rows: Ragged, count: int, normalize: bool = True) -> Ragged:
    """The `count` entries of each row that are largest in magnitude, as int8 weights of length about `UNIT`.

    Without `normalize`, a weight is `UNIT` times the value, which must then lie between -1 and 1.

    >>> kept = heaviest(Ragged.from_matrix(np.array([[5, 6, 7]]), np.array([[3, 1, -4]])), 2)
    >>> kept.ids.tolist(), kept.values.tolist()
    ([5, 7], [76, -102])
    """
    return Ragged(*_heaviest(rows.offsets, rows.ids, values_of(rows).astype(np.float32, copy=False), count, normalize))


@loop
def _heaviest(
    offsets: np.ndarray, ids: np.ndarray, values: np.ndarray, count: int, normalize: bool
) -> tuple[np.ndarray, ...]:
    room = min(len(ids), (len(offsets) - 1) * count)
    kept_offsets, kept_ids, weights = (
        np.zeros(len(offsets), np.int64),
        np.empty(room, np.int32),
        np.empty(room, np.int8),
    )
    chosen, histogram, size = np.empty(count, np.int64), np.zeros(MAGNITUDES + 1, np.int64), 0
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        # Counting the entries of each magnitude finds the least one that is kept, without a sort.
        scale, least, ties_left = 0.0, 0, count
        if stop - start > count:
            largest = 1e-300
            for entry in range(start, stop):
                largest = max(largest, abs(np.float64(values[entry])))
            scale, least = MAGNITUDES / largest, MAGNITUDES
            histogram[:] = 0
            for entry in range(start, stop):
                histogram[int(abs(np.float64(values[entry])) * scale)] += 1
            while histogram[least] < ties_left:
                ties_left -= histogram[least]
                least -= 1
        num_chosen, squares = 0, 1e-300
        for entry in range(start, stop):
            value = np.float64(values[entry])
            magnitude = int(abs(value) * scale)
            if magnitude > least or (magnitude == least and ties_left > 0):
                ties_left -= int(magnitude == least)
                chosen[num_chosen] = entry
                num_chosen += 1
                squares += value * value
        to_weight = UNIT / math.sqrt(squares if normalize else 1.0)
        for entry in chosen[:num_chosen]:
            kept_ids[size], weights[size] = ids[entry], math.floor(np.float64(values[entry]) * to_weight + 0.5)
            size += int(weights[size] != 0)
        kept_offsets[row + 1] = size
    return kept_offsets, kept_ids[:size], weights[:size]


@helper
def _insert(best_ids: np.ndarray, best_values: np.ndarray, item: int, value: float) -> None:
    """Put an item that beats the last of the best in its place among them. A tie goes to the earlier item."""
    place = len(best_ids) - 1
    while place > 0 and best_values[place - 1] < value:
        best_ids[place], best_values[place] = best_ids[place - 1], best_values[place - 1]
        place -= 1
    best_ids[place], best_values[place] = item, value


@loop
def best_of_each(offsets: np.ndarray, ids: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The ids of each row's `count` largest positive values, best first and padded with -1.

    >>> best_of_each(np.array([0, 3]), np.array([7, 8, 9], np.int32), np.array([1.0, -1.0, 2.0]), 3).tolist()
    [[9, 7, -1]]
    """
    best_ids, best_values = np.full((len(offsets) - 1, count), -1), np.zeros((len(offsets) - 1, count))
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            if values[entry] > best_values[row, -1]:
                _insert(best_ids[row], best_values[row], np.int64(ids[entry]), values[entry])
    return best_ids


@loop
def places_in_rows(offsets: np.ndarray, ids: np.ndarray, asked: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    """For each of the (rows, n) `asked` ids, its place in `ids` if its row has it, and otherwise -1."""
    places = np.full(asked.shape, -1)
    for row in range(len(asked)):
        for entry in range(offsets[row], offsets[row + 1]):
            scratch[ids[entry]] = entry + 1
        for slot in range(asked.shape[1]):
            if asked[row, slot] >= 0:
                places[row, slot] = scratch[asked[row, slot]] - 1
        for entry in range(offsets[row], offsets[row + 1]):
            scratch[ids[entry]] = 0
    return places


@dataclass(frozen=True)
class InvertedIndex:
    """For each term, the items that have it, heaviest first.

    Example:
        >>> items = heaviest(Ragged.from_lists([[0, 1], [1, 2], [3]]), 10)
        >>> index = InvertedIndex.build(items, num_terms=4)
        >>> index.search(heaviest(Ragged.from_lists([[1, 2]]), 10), count=3, budget=100)[0].tolist()
        [[1, 0, -1]]
    """

    postings: Ragged
    num_items: np.ndarray  # One number.

    @classmethod
    def build(cls, items: Ragged, num_terms: int) -> Self:
        """Index `items`, which are rows of terms with int8 weights."""
        return cls(transposed(items, num_terms), np.array([len(items)]))

    def search(self, queries: Ragged, count: int, budget: int) -> tuple[np.ndarray, np.ndarray]:
        """The `count` items with the largest positive inner products, and those products, for int8 `queries`.

        A query reads at most `budget` postings, the heaviest of each term. Until that bound cuts in, it is exact.

        Returns:
            Ids and products, each of shape (queries, count), best first, and padded with -1 and with 0.
        """
        postings, num_items = self.postings, int(self.num_items[0])
        rows = (queries.offsets, queries.ids, queries.values, postings.offsets, postings.ids, postings.values)
        return _search(*rows, count, budget, scratch=num_items)


def transposed(rows: Ragged, width: int) -> Ragged:
    """For each id under `width`, the rows that have it with their int8 weights, largest in magnitude first."""
    offsets = np.zeros(width + 1, np.int64)
    np.cumsum(np.bincount(rows.ids, minlength=width), out=offsets[1:])
    return Ragged(offsets, *_transpose(rows.offsets, rows.ids, rows.values, offsets))


@loop
def _transpose(offsets: np.ndarray, ids: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
    # Two counting sorts: by magnitude, and then by id, which keeps that order within an id.
    next_of_magnitude = np.zeros(UNIT + 2, np.int64)
    for weight in weights:
        next_of_magnitude[UNIT + 1 - abs(np.int64(weight))] += 1
    for magnitude in range(UNIT + 1):
        next_of_magnitude[magnitude + 1] += next_of_magnitude[magnitude]
    sorted_rows, sorted_ids = np.empty(len(ids), np.int32), np.empty(len(ids), np.int32)
    sorted_weights = np.empty(len(ids), np.int8)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            level = UNIT - abs(np.int64(weights[entry]))
            place = next_of_magnitude[level]
            next_of_magnitude[level] += 1
            sorted_rows[place], sorted_ids[place], sorted_weights[place] = row, ids[entry], weights[entry]
    next_of_id, rows, row_weights = starts.copy(), np.empty(len(ids), np.int32), np.empty(len(ids), np.int8)
    for entry in range(len(ids)):
        place = next_of_id[sorted_ids[entry]]
        next_of_id[sorted_ids[entry]] += 1
        rows[place], row_weights[place] = sorted_rows[entry], sorted_weights[entry]
    return rows, row_weights


@helper
def _share_budget(terms: np.ndarray, weights: np.ndarray, starts: np.ndarray, budget: int) -> np.ndarray:
    """How many postings to read of each term: in proportion to its squared weight, and what it cannot use goes on."""
    lengths, reads, total = np.empty(len(terms), np.int64), np.zeros(len(terms), np.int64), 0
    for place in range(len(terms)):
        lengths[place] = starts[terms[place] + 1] - starts[terms[place]]
        total += lengths[place]
    if total <= budget:
        return lengths
    left = budget
    for _ in range(4):
        claims, on_offer = np.int64(1), left
        for place in range(len(terms)):
            claims += np.int64(weights[place]) ** 2 * int(reads[place] < lengths[place])
        for place in range(len(terms)):
            more = min(lengths[place] - reads[place], int(on_offer / claims * np.int64(weights[place]) ** 2))
            reads[place] += more
            left -= more
    return reads


@loop
def _search(
    offsets: np.ndarray,
    terms: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    items: np.ndarray,
    item_weights: np.ndarray,
    count: int,
    budget: int,
    products: np.ndarray,
) -> tuple[np.ndarray, ...]:
    best_ids, best_products = np.full((len(offsets) - 1, count), -1), np.zeros((len(offsets) - 1, count))
    for row in range(len(offsets) - 1):
        row_terms, row_weights = terms[offsets[row] : offsets[row + 1]], weights[offsets[row] : offsets[row + 1]]
        reads = _share_budget(row_terms, row_weights, starts, budget)
        for place in range(len(row_terms)):
            start, weight = starts[row_terms[place]], np.int32(row_weights[place])
            for posting in range(start, start + reads[place]):
                products[np.uint32(items[posting])] += weight * item_weights[posting]
        # The same postings are read again, to pick the best items and to clear their sums.
        least = 0.0
        for place in range(len(row_terms)):
            start = starts[row_terms[place]]
            for posting in range(start, start + reads[place]):
                item = np.uint32(items[posting])
                if products[item] > least:
                    _insert(best_ids[row], best_products[row], np.int64(item), np.float64(products[item]))
                    least = best_products[row, -1]
                products[item] = 0
        for place in range(count):
            best_products[row, place] /= UNIT * UNIT
    return best_ids, best_products
