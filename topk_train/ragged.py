"""Rows of varying length, stored in flat arrays like a CSR matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Self

import numpy as np

LONG_ROW = 48  # From this length on, copying a row at a time is quicker than indexing each entry.


def _joined_spans(array: np.ndarray, spans: list[slice]) -> np.ndarray:
    return np.frombuffer(bytearray().join(map(array.data.__getitem__, spans)), array.dtype)


@dataclass(frozen=True)
class Ragged:
    """Rows of ids, such as each example's labels or words. Row r holds `ids[offsets[r]:offsets[r + 1]]`.

    Attributes:
        offsets: int64, shape (rows + 1,), starting at 0.
        ids: int32, shape (entries,).
        values: A float32 weight for each entry. None means that all are 1.

    >>> rows = Ragged.from_lists([[4, 7], [], [2]])
    >>> rows.lengths.tolist(), rows.row(0).tolist()
    ([2, 0, 1], [4, 7])
    >>> rows.take(np.array([2, 0])).padded()[0].tolist()
    [[2, -1], [4, 7]]
    """

    offsets: np.ndarray
    ids: np.ndarray
    values: np.ndarray | None = None

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        """Build rows from a list of ids for each."""
        offsets = np.fromiter(accumulate(map(len, rows), initial=0), np.int64, len(rows) + 1)
        return cls(offsets, np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]))

    @classmethod
    def from_matrix(cls, ids: np.ndarray, values: np.ndarray | None = None) -> Self:
        """Build rows of equal length from arrays of shape (rows, width)."""
        offsets = np.arange(len(ids) + 1, dtype=np.int64) * ids.shape[1]
        return cls(offsets, ids.astype(np.int32).ravel(), None if values is None else values.astype(np.float32).ravel())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        """The number of ids in each row."""
        return self.offsets[1:] - self.offsets[:-1]

    def row(self, index: int) -> np.ndarray:
        """Return the ids of one row."""
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def take(self, rows: np.ndarray) -> Self:
        """Return a copy of the rows at these indices, in that order."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.zeros(len(rows) + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        flat = [array for array in (self.ids, self.values) if array is not None]
        if offsets[-1] > LONG_ROW * len(rows) and all(array.flags.c_contiguous for array in flat):
            spans = list(map(slice, starts.tolist(), (starts + lengths).tolist()))
            return type(self)(offsets, *(_joined_spans(array, spans) for array in flat))
        entries = (starts - offsets[:-1]).repeat(lengths)
        entries += np.arange(offsets[-1])
        return type(self)(offsets, *(array[entries] for array in flat))

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Return ids padded with -1 and values padded with 0, both of shape (rows, width), with width at least 1."""
        lengths = self.lengths
        filled = np.arange(max(1, lengths.max(initial=0))) < lengths[:, None]
        ids, values = np.full(filled.shape, -1, np.int64), np.zeros(filled.shape, np.float32)
        ids[filled] = self.ids
        values[filled] = 1 if self.values is None else self.values
        return ids, values
