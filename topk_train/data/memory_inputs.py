"""Reads inputs that are held in memory, for training and for a trained model."""

import sys
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from topk_train.data.chunk import RawInputs, SparseRows
from topk_train.data.column_rows import ColumnRows
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.data.featurizers.sparse import SparseFeaturizer
from topk_train.data.limits import MAX_DENSE_WIDTH, MAX_FEATURES
from topk_train.data.reading.cells import is_missing
from topk_train.data.reading.formats.arrays import sparse_matrix_rows
from topk_train.data.reading.formats.columns import ID_NAMES, VECTOR_NAMES, ColumnFinder, listed
from topk_train.data.reading.frames import Frame, is_series, plain_name, plain_values
from topk_train.data.reading.options import TEXT_KINDS, ReadOptions
from topk_train.data.reading.roles import infer_roles, joined_texts, read_columns
from topk_train.data.tensor_rows import TensorRows, to_numpy
from topk_train.data.texts import Texts
from topk_train.errors import RowError, UserError

_NAME = "the inputs"
_READY = (SparseRows, ColumnRows, TensorRows, Texts)  # These have been read and checked already.


def is_sparse_matrix(value: object) -> bool:
    """Whether `value` is a scipy sparse matrix or array. There can be none unless scipy has been imported."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def as_rows(values: Any, name: str) -> Frame | np.ndarray | list[Any]:
    """Any collection of rows as one of three types. `name` is what messages call it."""
    if type(values) is list:
        return values
    if (frame := Frame.of(values)) is not None:
        return frame
    if hasattr(values, "detach"):  # A torch tensor.
        values = to_numpy(values)
    elif hasattr(values, "__array__") and not is_series(values):
        values = np.asarray(values.filled(np.nan) if np.ma.is_masked(values) else values)
    is_scalar = isinstance(values, str | bytes) or (isinstance(values, np.ndarray) and values.ndim == 0)
    if is_scalar or isinstance(values, Mapping | Set) or not hasattr(values, "__len__"):
        raise UserError(
            f"{name} must be a list, an array or a frame with one entry for each row, but got "
            f"{type(values).__name__}; put a single row in a list"
        )
    if isinstance(values, np.ndarray):
        return values.tolist() if values.ndim == 1 and values.dtype.kind in "OUT" else values
    return plain_values(values) if is_series(values) else list(values)


def _first_filled(rows: list[Any]) -> Any:
    return next((row for row in rows if not is_missing(row) and not (isinstance(row, Mapping) and not row)), None)


def _are_records(rows: list[Any]) -> bool:
    """Whether these are dicts of named columns, rather than `{id: value}`."""
    first = _first_filled(rows)
    return isinstance(first, Mapping) and not all(isinstance(key, Integral) or str(key).isdigit() for key in first)


def _rows_or_frame(X: Any) -> Any:
    """A sparse matrix, a `Frame`, an array or a list."""
    if is_sparse_matrix(X) or isinstance(X, _READY):
        return X
    rows = as_rows(X, _NAME)
    if isinstance(rows, np.ndarray) and rows.shape[1:] == (1,) and rows.dtype.kind in "OUT":
        cells = rows[:, 0].tolist()
        return cells if isinstance(_first_filled(cells), str) else rows
    return Frame.from_records(rows) if isinstance(rows, list) and _are_records(rows) else rows


def _check_matrix(matrix: Any, max_width: int) -> None:
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise UserError(
            f"expected texts, or a 2-D array of real numbers, but got {matrix.dtype} of shape {matrix.shape}. "
            "Reshape your data: reshape(-1, 1) for a single feature, or reshape(1, -1) for a single row"
        )
    if not 0 < matrix.shape[1] <= max_width:
        raise UserError(f"a row must have 1 to {max_width:,} features, but the shape is {matrix.shape}")


def _sparse_rows(matrix: Any) -> SparseRows:
    """A sparse or dense matrix as `SparseRows`."""
    from scipy import sparse

    _check_matrix(matrix, MAX_FEATURES)
    return sparse_matrix_rows(sparse.csr_array(matrix if is_sparse_matrix(matrix) else _dense_rows(matrix)))


def _dense_rows(rows: np.ndarray | list[Any]) -> np.ndarray:
    """An array or a list of lists as a finite float32 matrix."""
    if isinstance(rows, np.ndarray):
        _check_matrix(rows, MAX_DENSE_WIDTH)
        if rows.dtype.kind not in "biuf":
            rows = rows.tolist()
    try:
        return DenseFeaturizer(len(rows[0]) if isinstance(rows, list) else rows.shape[1]).matrix(rows)
    except UserError as error:
        raise UserError(f"{error}. For strings or missing values (NaN) beside numbers, pass a DataFrame") from None


def _texts(rows: list[Any]) -> list[Any]:
    """`rows`, with an empty text for each missing value."""
    return rows if set(map(type, rows)) <= {str} else ["" if is_missing(row) else row for row in rows]


def _vector_column(frame: Frame, options: ReadOptions) -> str | None:
    """The column in which each cell is a whole row of features, if there is one."""
    names = ColumnFinder(list(frame.columns), _NAME).usual(options.text_columns or VECTOR_NAMES) or list(frame.columns)
    if len(names) != 1:
        return None
    first = _first_filled(frame.cells(names[0]))
    is_numbers = isinstance(first, list | tuple | np.ndarray) and len(first) > 0 and not isinstance(first[0], str)
    return names[0] if is_numbers or isinstance(first, Mapping) else None


def _check_records(frame: Frame, names: Sequence[str]) -> None:
    if frame.records is not None and (row := frame.first_without(names)) is not None:
        raise RowError(row, f"the record has no {listed(names, ' or ')}; add it, as null if it is missing")


def checked_rows(rows: Any, index_base: int = 0) -> RawInputs:
    """Rows that are no `Frame`, checked, in the form in which a file's reader gives them."""
    if isinstance(rows, _READY):
        return rows
    if is_sparse_matrix(rows):
        return _sparse_rows(rows)
    if isinstance(rows, np.ndarray):
        return _dense_rows(rows)
    first = _first_filled(rows)
    if isinstance(first, Mapping):
        return replace(SparseFeaturizer(0, index_base).parse(rows), index_base=index_base)
    if first is not None and not isinstance(first, str | bytes):
        return _dense_rows(rows if np.ndim(rows[0]) else np.array(rows, object))
    texts = _texts(rows)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise RowError(row, f"expected text, but got {type(text).__name__} {text!r:.60}; make it a str")
    return list(map(str.strip, texts))


def training_inputs(X: Any, options: ReadOptions, key_column: str | None) -> tuple[RawInputs, ReadOptions]:
    """The inputs of the training rows, and `options` with the role of every column that they came from."""
    rows = _rows_or_frame(X)
    if not isinstance(rows, Frame):
        if options.input_columns:
            raise UserError("text_columns, category_columns and number_columns need X as a DataFrame or as records")
        return checked_rows(rows), options
    if len(rows) == 0:
        raise UserError("there are no rows; at least one is needed")
    skipped = ColumnFinder(list(rows.columns), _NAME).usual([key_column] if key_column else [])
    others = replace(rows, columns={name: column for name, column in rows.columns.items() if name not in skipped})
    if not options.input_columns and (name := _vector_column(others, options)) is not None:
        if unused := [other for other in others.columns if other != name and plain_name(other) not in ID_NAMES]:
            raise UserError(f"the column of vectors {name!r} cannot be mixed with {listed(unused)}; pass it alone")
        # It is remembered as it is for a file, where text_columns can also name a column of vectors.
        return checked_rows(rows.cells(name)), replace(options, text_columns=[name])
    stated = ColumnFinder(skipped, _NAME).usual(options.input_columns)
    options = infer_roles([*others.columns, *stated], [rows], options, _NAME)
    return read_columns(rows, options, _NAME), options


def column_values(X: Any, name: str, option: str) -> list[Any]:
    """The cells of the column of `X` that `option` names."""
    frame = _rows_or_frame(X)
    if not isinstance(frame, Frame):
        raise UserError(f"{option} needs X as a DataFrame or as records; otherwise, give the validation rows yourself")
    cells = frame.cells(ColumnFinder(list(frame.columns), _NAME).stated(name, option))
    return [None if is_missing(cell) else cell for cell in cells]


def _for_text_model(rows: Any, options: ReadOptions) -> Any:
    if isinstance(rows, list):
        return _texts(rows)
    if not isinstance(rows, Frame):
        if rows.ndim == 1 and all(map(is_missing, rows)):  # pandas gives a column of nothing but NaN a float type.
            return [""] * len(rows)
        raise UserError(f"this model takes text, but got {rows.dtype} of shape {rows.shape}; pass a list of texts")
    finder, wanted = ColumnFinder(list(rows.columns), _NAME), options.text_columns or []
    if len(rows.columns) == 1 and (len(wanted) < 2 or not finder.usual(wanted)):
        return joined_texts(rows, list(rows.columns))
    taken = finder.usual([options.label_column or "", *([options.id_column] if options.id_column else ID_NAMES)])
    if names := finder.all_stated(options, "text_columns") or finder.found_inputs(options, taken):
        _check_records(rows, names)
        return joined_texts(rows, names)
    raise finder.no_text()


def _for_numeric_model(rows: Any, options: ReadOptions, width: int | None) -> Any:
    """`width` is that of a dense model, and None for a sparse one."""
    if isinstance(rows, Frame):
        if options.dense_columns:
            rows = read_columns(rows, options, _NAME)
        elif (name := _vector_column(rows, options)) is not None:
            rows = rows.cells(name)
        elif rows.records is not None:
            return rows.records  # The model knows no names, and keys have no order. `transform` says what it takes.
        else:
            rows = read_columns(rows, ReadOptions(dense_columns=list(rows.columns)), _NAME)
    if isinstance(rows, list):
        holds_vectors = width is None and isinstance(rows[0], list | tuple | np.ndarray)
        return _sparse_rows(_dense_rows(rows)) if holds_vectors else rows
    if width is None:
        return _sparse_rows(rows)
    _check_matrix(rows, MAX_FEATURES)
    if rows.shape[1] != width:
        raise UserError(f"row 0: expected {width} numbers, but got {rows.shape[1]}; pass the features of training")
    if is_sparse_matrix(rows):
        return rows.toarray()
    return rows if rows.dtype.kind in "biuf" else rows.tolist()


def inputs_of_kind(X: Any, kind: str, options: ReadOptions, width: int | None = None) -> Any:
    """`X` for a featuriser of this kind, with the columns that `options` names. `width` is a dense featuriser's."""
    if isinstance(X, _READY):
        return X
    if kind not in (*TEXT_KINDS, "sparse", "dense", "columns"):
        rows = as_rows(X, _NAME)
        if isinstance(rows, Frame) and len(rows.columns) != 1:
            raise UserError(f"this model takes one column of inputs, but got {listed(list(rows.columns))}")
        return rows.cells(*rows.columns) if isinstance(rows, Frame) else rows
    rows = _rows_or_frame(X)
    if not is_sparse_matrix(rows) and len(rows) == 0:
        return []
    if kind == "columns" or (options.dense_columns and isinstance(rows, list) and isinstance(rows[0], Mapping)):
        if isinstance(rows, list) and isinstance(rows[0], Mapping):
            rows = Frame.from_records(rows)  # Columns may be named by numbers, as feature ids are.
        if not isinstance(rows, Frame):
            raise UserError(
                f"this model takes a DataFrame, or records, with the columns {listed(options.input_columns)}"
            )
        _check_records(rows, options.input_columns)
        return read_columns(rows, options, _NAME)
    if kind in ("sparse", "dense"):
        return _for_numeric_model(rows, options, width if kind == "dense" else None)
    return _for_text_model(rows, options)


def model_inputs(featurizer: Featurizer, X: Any) -> Any:
    """Turn inputs in any form into what a trained featuriser's `transform` takes. The result has a `len()`.

    Columns are found as they are in a file: by the names that the model remembers, and otherwise by the usual names.

    Args:
        featurizer: The trained model's.
        X: Any form that `from_arrays` takes, the `inputs` of a reader's chunk, or a list of images.

    Example:
        >>> from topk_train.data.featurizers.text import TextFeaturizer
        >>> featurizer = TextFeaturizer.fit(["green tea"])
        >>> model_inputs(featurizer, [{"text": "in a pot", "title": "Tea"}, {"text": None}])
        ['Tea in a pot', '']
    """
    if type(X) is list and X:  # A server's single rows should not pay for the general case.
        first = X[0]
        if featurizer.kind in TEXT_KINDS and type(first) is str:
            return _texts(X)
        if featurizer.kind in ("dense", "tensor") and type(first) is list:
            return X
        if featurizer.kind == "sparse" and type(first) is dict and str(next(iter(first), 0)).isdigit():
            return X
    options = ReadOptions().for_model(featurizer)
    return inputs_of_kind(X, featurizer.kind, options, getattr(featurizer, "width", None))
