"""Finds each query's best labels by scoring all of them on the CPU, with no rows × labels array."""

import numpy as np

from topk_train.inference.tables import NarrowTable, VectorTable, row_blocks

QUERIES_PER_PASS, SCORES_PER_PASS = 256, 2**22
FEWEST_QUERIES_TO_WIDEN = 24  # For fewer, scanning the 8-bit codes once each is quicker than making float32 of them.
_ROUNDING = 1e-5  # More than float32 loses in a dot product, as a share of the score.


def best_places(scores: np.ndarray, count: int) -> np.ndarray:
    """The ascending places of the `count` best scores. Among equal scores, the lowest places win.

    >>> best_places(np.array([1, 5, 1, 1, 2]), 3).tolist()
    [0, 1, 4]
    """
    if count >= len(scores):
        return np.arange(len(scores))
    lowest_kept = np.partition(scores, -count)[-count]
    places = (scores >= lowest_kept).nonzero()[0]
    if len(places) == count:
        return places
    tied = np.flatnonzero(scores[places] == lowest_kept)
    return np.delete(places, tied[len(tied) - (len(places) - count) :])


def column_scores(table: VectorTable, query: np.ndarray) -> np.ndarray:
    """Every label's score for a query that has at most one entry which is not 0, as a blind row's has."""
    column = int(np.abs(query).argmax())
    if not isinstance(table, NarrowTable):
        return table[:, column] * query[column]
    if column >= table.dim - table.tail.shape[1]:
        return table.tail[:, column - table.dim] * query[column]
    return table.codes[:, column] * table.scales * query[column]


def _possible_winners(table: NarrowTable, query: np.ndarray, count: int) -> np.ndarray:
    """The ids of all labels that may be among the `count` best. They are seldom more than twice as many."""
    scores, errors = table.bounded_scores(query)
    at_least = scores - errors
    at_least.partition(-count)
    scores += errors
    return (scores >= at_least[-count] - _ROUNDING * abs(at_least[-count])).nonzero()[0]


def _best_of_pass(table: VectorTable, queries: np.ndarray, count: int) -> list[np.ndarray]:
    """The ids of each query's `count` best labels, by matrix products with one stretch of labels after another."""
    best_ids, best_scores = [np.empty(0, np.int64)] * len(queries), [np.empty(0, np.float32)] * len(queries)
    for stretch in row_blocks(len(table), len(queries), SCORES_PER_PASS):
        scores = np.empty((len(queries), stretch.stop - stretch.start), np.float32)
        if isinstance(table, NarrowTable):
            for block in row_blocks(scores.shape[1], table.dim, 2**19):
                vectors = table[stretch.start + block.start : stretch.start + block.stop]
                np.matmul(queries, vectors.T, out=scores[:, block])
        else:
            np.matmul(queries, table[stretch].T, out=scores)
        for row, (row_scores, earlier) in enumerate(zip(scores, best_scores, strict=True)):
            is_full = len(earlier) == count
            places = (row_scores > earlier.min()).nonzero()[0] if is_full else best_places(row_scores, count)
            if len(places):
                merged = np.concatenate([earlier, row_scores[places]])
                kept = best_places(merged, count)
                best_ids[row] = np.concatenate([best_ids[row], stretch.start + places])[kept]
                best_scores[row] = merged[kept]
    return best_ids


def shortlists(table: VectorTable, queries: np.ndarray, count: int) -> list[np.ndarray]:
    """For each query, label ids that include its `count` best, in no order.

    Args:
        table: The label vectors, as float32 or in 8 bits.
        queries: float32, shape (rows, dim).
        count: How many labels each query needs.
    """
    if count >= len(table):
        return [np.arange(len(table))] * len(queries)
    if isinstance(table, NarrowTable) and len(queries) < FEWEST_QUERIES_TO_WIDEN:
        return [_possible_winners(table, query, count) for query in queries]
    if len(queries) == 1:
        return [best_places(table @ queries[0], count)]
    passes = np.array_split(queries, -(-len(queries) // QUERIES_PER_PASS) or 1)
    return [ids for part in passes for ids in _best_of_pass(table, part, count)]
