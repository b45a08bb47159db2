"""Rows of varying length, stored flat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Row r holds `ids[offsets[r]:offsets[r + 1]]`, with matching `values` (all 1 when None)."""

    offsets: np.ndarray  # int64, rows + 1, starting at 0
    ids: np.ndarray  # int32
    values: np.ndarray | None = None  # float32

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum([len(row) for row in rows], out=offsets[1:])
        return cls(offsets, np.fromiter((item for row in rows for item in row), np.int32, offsets[-1]))

    @classmethod
    def from_matrix(cls, ids: np.ndarray, values: np.ndarray | None = None) -> Self:
        """Rows of equal length, from (rows, width) arrays."""
        offsets = np.arange(len(ids) + 1, dtype=np.int64) * ids.shape[1]
        return cls(offsets, ids.astype(np.int32).ravel(), None if values is None else values.astype(np.float32).ravel())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def row(self, index: int) -> np.ndarray:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def take(self, rows: np.ndarray) -> Self:
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        picks = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return type(self)(offsets, self.ids[picks], None if self.values is None else self.values[picks])

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """(rows, width) ids padded with -1 and values padded with 0; the width is at least 1."""
        lengths = self.lengths
        filled = np.arange(max(1, lengths.max(initial=0))) < lengths[:, None]
        ids, values = np.full(filled.shape, -1, np.int64), np.zeros(filled.shape, np.float32)
        ids[filled] = self.ids
        values[filled] = 1 if self.values is None else self.values
        return ids, values
