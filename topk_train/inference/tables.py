"""Tables of vectors in 8 or 4 bits an entry, which are read where they lie, such as in a memory map."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import simsimd

BLOCK_ENTRIES = 2**17  # A block of float32 stays in a core's own cache.
LARGEST_CODE = {8: 127, 4: 7}
PARTS = ("codes", "scales", "tail")
# A scale keeps 16 significant bits, so that its product with a code is exact. Narrowing twice then changes nothing.
_SCALE_MASK = np.uint32(0xFFFFFF00)


def row_blocks(rows: int, dim: int, entries: int = BLOCK_ENTRIES) -> Iterator[slice]:
    """Consecutive slices of a table's rows, of about so many entries each."""
    step = max(1, entries // max(dim, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@dataclass(frozen=True, eq=False)
class NarrowTable:
    """A (rows, dim) table in which a row is whole numbers times a scale of its own. Indexing gives float32 rows.

    Attributes:
        codes: int8. With 4 bits, a byte's high half is a column of the row's first half, and its low half the same
            column of the second half.
        scales: float32, shape (rows,).
        tail: The last columns, which stay float32, shape (rows, columns). Biases have another size than the rest.
        bits: 8 or 4.
        dim: The number of columns in all.

    Example:
        >>> table = NarrowTable.of(np.array([[127, -3.2, 0.125]]), bits=8, tail_columns=1)
        >>> table.codes.tolist(), table[0].tolist()
        ([[127, -3]], [127.0, -3.0, 0.125])
    """

    codes: np.ndarray
    scales: np.ndarray
    tail: np.ndarray
    bits: int
    dim: int

    @classmethod
    def empty(cls, rows: int, dim: int, bits: int, tail_columns: int = 0) -> Self:
        """A table whose rows are yet to be assigned."""
        if dim - tail_columns == 1:  # It fills a byte either way, and `table_from` tells the bits by the width.
            bits = 8
        codes = np.empty((rows, -(-(dim - tail_columns) * bits // 8)), np.int8)
        return cls(codes, np.empty(rows, np.float32), np.empty((rows, tail_columns), np.float32), bits, dim)

    @classmethod
    def of(cls, vectors: np.ndarray, bits: int, tail_columns: int = 0) -> Self:
        """The table that is nearest to the finite (rows, dim) `vectors`."""
        table = cls.empty(len(vectors), vectors.shape[1], bits, tail_columns)
        for block in row_blocks(*table.shape):
            table[block] = vectors[block]
        return table

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.dim

    @property
    def _coded_columns(self) -> int:
        return self.dim - self.tail.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __setitem__(self, rows: slice, vectors: np.ndarray) -> None:
        coded, self.tail[rows] = np.hsplit(np.asarray(vectors, np.float32), [self._coded_columns])
        scales = np.abs(coded).max(axis=1) / np.float32(LARGEST_CODE[self.bits])
        self.scales[rows] = scales = (scales.view(np.uint32) & _SCALE_MASK).view(np.float32)
        # A row that is too small for a scale of full precision rounds to zero.
        codes = np.rint(coded / np.maximum(scales, np.finfo(np.float32).tiny)[:, None]).astype(np.int8)
        if self.bits == 4:
            codes, low = np.hsplit(codes, [self.codes.shape[1]])
            codes = codes * np.int8(16)
            codes[:, : low.shape[1]] |= low & 15
        self.codes[rows] = codes

    def _whole_numbers(self, rows: Any) -> np.ndarray:
        codes = (
            self.codes.take(rows, axis=0) if isinstance(rows, np.ndarray) and rows.dtype != bool else self.codes[rows]
        )
        if self.bits == 8:
            return codes
        return np.concatenate([codes >> 4, (codes << 4) >> 4], axis=-1)[..., : self._coded_columns]

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Whole rows as float32, for a number, a slice, a mask, or an array of ids of any shape."""
        numbers = self._whole_numbers(rows)
        vectors = np.empty((*numbers.shape[:-1], self.dim), np.float32)
        vectors[..., : self._coded_columns] = numbers
        vectors[..., self._coded_columns :] = 0
        vectors *= self.scales[rows][..., None]
        vectors[..., self._coded_columns :] = self.tail[rows]
        return vectors

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        vectors = np.empty(self.shape, dtype or np.float32)
        for block in row_blocks(*self.shape):
            vectors[block] = self[block]
        return vectors

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        return np.concatenate([self[block] @ other for block in row_blocks(*self.shape)])

    def weighted_sum(self, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`weights @ self[ids]`, with less work."""
        total = (weights * self.scales[ids]) @ self._whole_numbers(ids).astype(np.float32)
        return np.concatenate([total, weights @ self.tail[ids]]) if self.tail.shape[1] else total

    @cached_property
    def _lengths(self) -> np.ndarray:
        """The length of each row's coded part."""
        squares = np.asarray(simsimd.dot(self.codes, self.codes), np.float32).reshape(-1)  # type: ignore[arg-type]
        return np.sqrt(squares) * self.scales

    def bounded_scores(self, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every row's product with `query`, roughly, and the most that each is off. For 8 bits only.

        The query is rounded to 8 bits too, so that the CPU multiplies the codes as they lie, which NumPy cannot do.
        By the Cauchy-Schwarz inequality, the error is at most a row's length times that of what the rounding lost.
        """
        coded, tail = query[: self._coded_columns], query[self._coded_columns :]
        step = np.float32(max(np.abs(coded).max() / LARGEST_CODE[8], np.finfo(np.float32).tiny))
        rounded = np.rint(coded / step)
        lost = coded - rounded * step
        scores = np.empty((1, len(self)), np.float32)
        simsimd.cdist(rounded.astype(np.int8)[None], self.codes, "dot", out=scores)
        scores = scores[0]
        scores *= self.scales
        scores *= step
        for column in tail.nonzero()[0]:
            scores += tail[column] * self.tail[:, column]
        return scores, self._lengths * np.sqrt(lost @ lost)


VectorTable: TypeAlias = np.ndarray | NarrowTable
"""Either gives `len`, `shape`, float32 rows by indexing, and `table @ vector`."""


def table_arrays(name: str, table: VectorTable) -> dict[str, np.ndarray]:
    """The named arrays under which a table is saved."""
    if isinstance(table, NarrowTable):
        return {f"{name}.{part}": getattr(table, part) for part in PARTS}
    return {name: table}


def table_from(arrays: Mapping[str, np.ndarray], name: str, dim: int) -> VectorTable:
    """The table that `table_arrays` gave. Raises `ValueError` if the arrays do not make one of `dim` columns."""
    if name in arrays:
        if arrays[name].shape[1:] == (dim,):
            return arrays[name].astype(np.float32, copy=False)
    else:
        codes, scales, tail = (arrays[f"{name}.{part}"] for part in PARTS)
        has_types = (codes.dtype, scales.dtype, tail.dtype) == (np.int8, np.float32, np.float32)
        for bits in LARGEST_CODE:
            expected = (len(tail), -(-(dim - tail.shape[1]) * bits // 8))
            if has_types and codes.shape == expected and scales.shape == expected[:1]:
                return NarrowTable(codes, scales, tail, bits, dim)
    raise ValueError(f"the table {name!r} and the encoder differ in size")
