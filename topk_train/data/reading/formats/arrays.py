"""Sparse matrices in npz, as SciPy and PECOS save them, and dense arrays in npy. Nothing is ever unpickled."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from topk_train.data.chunk import Chunk, SparseRows, no_labels
from topk_train.data.limits import MAX_DENSE_WIDTH, MAX_FEATURES, MAX_MATRIX_ROWS
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source
from topk_train.errors import RowError
from topk_train.ragged import Ragged

_NPZ_LAYOUT = "a sparse matrix as scipy.sparse.save_npz writes it, with the arrays data, indices, indptr and shape"
_NPY_LAYOUT = "an array of numbers with one row per example, as numpy.save writes it"
_DAMAGE = (ValueError, TypeError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, TokenError)
_CHUNK_NUMBERS = 1 << 21


def load_sparse_matrix(source: Source) -> SparseRows:
    """The whole matrix, since npz cannot be read in parts."""
    from scipy import sparse

    file = source.whole()
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if not {"data", "shape", "format"} <= set(names):
                raise ValueError(f"it holds {', '.join(names):.100}")
            num_rows, width = map(int, np.lib.format.read_array(archive.open("shape.npy")))
        if width > MAX_FEATURES or num_rows > MAX_MATRIX_ROWS:
            limits = f"{MAX_MATRIX_ROWS:,} rows and {MAX_FEATURES:,} columns"
            raise ValueError(f"its shape, {num_rows:,} × {width:,}, is beyond the limits of {limits}")
        if not isinstance(file, Path):
            file.seek(0)
        matrix = sparse.load_npz(file)
        if matrix.dtype.kind not in "biuf":
            raise ValueError(f"its values are {matrix.dtype}")
        if hasattr(matrix, "check_format"):
            matrix.check_format()  # SciPy's compiled code trusts the indices.
        matrix = matrix.tocsr()
    except (*_DAMAGE, KeyError, NotImplementedError) as error:
        raise source.error(None, f"expected {_NPZ_LAYOUT}, but {error}") from None
    try:
        return sparse_matrix_rows(matrix)
    except RowError as error:
        raise source.error(None, str(error)) from None


def sparse_matrix_rows(matrix: Any) -> SparseRows:
    """A CSR matrix as `SparseRows`, if all its values are finite."""
    with np.errstate(over="ignore"):
        values = matrix.data.astype(np.float32)
    if not (is_finite := np.isfinite(values)).all():
        row = np.searchsorted(matrix.indptr, entry := is_finite.argmin(), side="right") - 1
        raise RowError(row, f"it holds {matrix.data[entry]}; no value may be NaN, infinite or beyond float32")
    rows = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), values)
    return SparseRows(rows, 0, matrix.shape[1])


def load_dense_array(source: Source) -> np.ndarray:
    file = source.whole()
    try:
        array = np.lib.format.open_memmap(file, "r") if isinstance(file, Path) else np.lib.format.read_array(file)
    except _DAMAGE as error:
        cause = "it holds Python objects" if "object" in str(error).lower() else f"it cannot be read ({error})"
        raise source.error(None, f"expected {_NPY_LAYOUT}, but {cause}") from None
    return np.asarray(array)


def read_npz(source: Source, request: Request) -> Iterator[Chunk]:
    inputs = load_sparse_matrix(source)
    yield Chunk(inputs, no_labels(len(inputs)))


def read_npy(source: Source, request: Request) -> Iterator[Chunk]:
    array = load_dense_array(source)
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise source.error(None, f"expected {_NPY_LAYOUT}, but it holds {array.dtype} of shape {array.shape}")
    if not 0 < array.shape[1] <= MAX_DENSE_WIDTH:
        raise source.error(None, f"a dense row holds 1 to {MAX_DENSE_WIDTH:,} numbers, but the shape is {array.shape}")
    step = max(1, _CHUNK_NUMBERS // array.shape[1])
    for start in range(0, len(array), step):
        with np.errstate(over="ignore"):
            rows = np.ascontiguousarray(array[start : start + step], np.float32)
        if len(bad := start + np.flatnonzero(~np.isfinite(rows).all(axis=1))):
            raise source.error(None, f"row {bad[0]} holds NaN, or a number too large for float32; mend that row")
        yield Chunk(rows, no_labels(len(rows)))
