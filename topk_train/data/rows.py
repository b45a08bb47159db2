"""Whole-array operations on `Ragged` rows that readers and featurisers share."""

from collections.abc import Sequence

import numpy as np

from topk_train.ragged import Ragged


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where rows of these lengths start when stored flat, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def row_of_each(rows: Ragged) -> np.ndarray:
    """The row that each entry belongs to."""
    return np.arange(len(rows)).repeat(rows.lengths)


def join_rows(parts: Sequence[Ragged]) -> Ragged:
    """The rows of all `parts`, one part after the other."""
    values = [part.values for part in parts if part.values is not None]
    return Ragged(
        offsets_of(np.concatenate([part.lengths for part in parts])),
        np.concatenate([part.ids for part in parts]),
        np.concatenate(values) if values else None,
    )


def slice_rows(rows: Ragged, start: int, stop: int) -> Ragged:
    """The rows from `start` up to `stop`, without a copy of their entries."""
    offsets = rows.offsets[start : stop + 1]
    entries = slice(offsets[0], offsets[-1])
    return Ragged(offsets - offsets[0], rows.ids[entries], None if rows.values is None else rows.values[entries])


def keep_entries(rows: Ragged, keep: np.ndarray) -> Ragged:
    """The same rows with only those entries where the boolean `keep` is true."""
    if keep.all():
        return rows
    return Ragged(offsets_of(keep)[rows.offsets], rows.ids[keep], None if rows.values is None else rows.values[keep])


def _from_keys(keys: np.ndarray, values: np.ndarray | None, num_rows: int) -> Ragged:
    """Rows from ascending keys, each with a row in its upper 32 bits and an id in its lower 32."""
    offsets = np.searchsorted(keys, np.arange(num_rows + 1) << 32)
    return Ragged(offsets, (keys & 0xFFFFFFFF).astype(np.int32), None if values is None else values.astype(np.float32))


def count_entries(row_of: np.ndarray, ids: np.ndarray, num_rows: int) -> Ragged:
    """Each row's distinct ids, ascending, with how often each occurs. Ids must not be negative."""
    keys, counts = np.unique(row_of << 32 | ids, return_counts=True)
    return _from_keys(keys, counts, num_rows)


def merge_repeats(rows: Ragged) -> Ragged:
    """Each row's ids ascending and distinct, with the values of a repeated id added up. Ids must not be negative."""
    keys = row_of_each(rows) << 32 | rows.ids
    if (keys[1:] > keys[:-1]).all():
        return rows
    keys, merged = np.unique(keys, return_inverse=True)
    largest = np.finfo(np.float32).max
    sums = None if rows.values is None else np.bincount(merged, rows.values).clip(-largest, largest)
    return _from_keys(keys, sums, len(rows))


def weigh(rows: Ragged, weights: np.ndarray | None, normalize: bool = True) -> Ragged:
    """Multiply each value by its id's weight, then scale each row to length 1."""
    # In float64, where the square of any float32 is finite.
    values = np.ones(len(rows.ids)) if rows.values is None else rows.values.astype(np.float64)
    if weights is not None:
        values *= weights[rows.ids]
    if normalize:
        row_of = row_of_each(rows)
        values /= np.sqrt(np.bincount(row_of, values * values))[row_of]
    return Ragged(rows.offsets, rows.ids, values.astype(np.float32))


def inverse_document_frequency(rows_with_feature: np.ndarray, num_rows: int) -> np.ndarray:
    """1 + ln((1 + rows) / (1 + rows with the feature)), which is scikit-learn's smoothed form."""
    return (1 + np.log((1 + num_rows) / (1 + rows_with_feature))).astype(np.float32)
