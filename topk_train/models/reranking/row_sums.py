"""Sums the training rows by label or by feature, and keeps the largest entries of each sum."""

from collections.abc import Iterator

import numpy as np

from topk_train.data.rows import join_rows, row_of_each
from topk_train.models.reranking.sparse_search import heaviest, values_of
from topk_train.ragged import Ragged

KEYS_PER_PASS = 4096  # Bounds the memory of the sums before they are cut to size.
IMAGINED_ROWS = 2  # Each key has so many more rows with no label at all, so that one shared row is no certainty.


def _sums(keys: Ragged, num_keys: int, rows: Ragged, width: int) -> Iterator[tuple[int, Ragged]]:
    """For each key, the sum of the `rows` that have it, weighted by its value there; in numbered batches."""
    from scipy.sparse import csr_array

    def to_matrix(rows: Ragged, width: int) -> csr_array:
        # With 64-bit offsets, scipy would copy the ids to 64 bits too.
        parts = (values_of(rows).astype(np.float32), rows.ids, rows.offsets.astype(np.int32))
        return csr_array(parts, shape=(len(rows), width))

    rows_of_key, matrix = to_matrix(keys, num_keys).T.tocsr(), to_matrix(rows, width)
    for start in range(0, num_keys, KEYS_PER_PASS):
        sums = rows_of_key[start : start + KEYS_PER_PASS] @ matrix
        yield start, Ragged(sums.indptr.astype(np.int64), sums.indices.astype(np.int32, copy=False), sums.data)


def mean_rows(labels: Ragged, num_labels: int, bags: Ragged, num_features: int, count: int) -> Ragged:
    """For each label, what `heaviest` keeps of the mean of its rows' `bags`."""
    return join_rows([heaviest(sums, count) for _, sums in _sums(labels, num_labels, bags, num_features)])


def likeliest_labels(keys: Ragged, num_keys: int, labels: Ragged, num_labels: int, count: int) -> Ragged:
    """For each key, the `count` labels that have the largest shares of its rows.

    Args:
        keys: Each row's features or labels. A row counts for a key by its value there, which must not be negative.
        num_keys: Their range.
        labels: Each row's labels.
        num_labels: Their range.
        count: The most labels to keep for a key.

    Returns:
        The labels, with the roots of their shares as int8 weights.
    """
    weights, parts = values_of(keys), []
    totals = np.bincount(keys.ids, weights, num_keys) + IMAGINED_ROWS * weights.sum(dtype=float) / max(1, len(weights))
    for start, sums in _sums(keys, num_keys, labels, num_labels):
        roots = np.sqrt(sums.values / totals[start + row_of_each(sums)])
        parts.append(heaviest(Ragged(sums.offsets, sums.ids, roots), count, normalize=False))
    return join_rows(parts)
