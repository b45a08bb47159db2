"""Reads labels that are held in memory, in the forms that scikit-learn users know."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, Literal

import numpy as np

from topk_train.data.chunk import LabelRows
from topk_train.data.limits import MAX_LABELS
from topk_train.data.memory_inputs import as_rows, is_sparse_matrix
from topk_train.data.reading.cells import is_missing
from topk_train.data.reading.formats.label_cells import name_of
from topk_train.data.reading.frames import Frame, plain_values
from topk_train.data.rows import keep_entries, offsets_of
from topk_train.errors import UserError
from topk_train.ragged import Ragged

_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True)
class Labels:
    """The labels of some rows, and what is needed to answer in the form in which they came.

    Attributes:
        form: "single" for a label a row, "lists" for any number of labels a row, or "matrix" for a 0/1 matrix.
        rows: Each row's label names, which are strings. A missing label (None, NaN or "") is left out.
        classes: The user's own value for each name. For a matrix it holds every column, in order.
    """

    form: Literal["single", "lists", "matrix"]
    rows: LabelRows
    classes: dict[str, Any]

    def __len__(self) -> int:
        return len(self.rows)


def label_name(value: Any) -> str:
    """The name that a model knows a label by, which is the same as if it had been read from a file.

    >>> label_name(3), label_name(3.0), label_name(" tea"), label_name(True), label_name(None)
    ('3', '3', 'tea', 'true', '')
    """
    value = value.item() if isinstance(value, np.generic) else value
    if not (is_missing(value) or isinstance(value, str | int) or (isinstance(value, float) and value.is_integer())):
        kind = f"{value!r:.60}" + " is continuous" * isinstance(value, float)
        raise UserError(f"Unknown label type: {kind}; a label must be a string, a whole number or a bool")
    return name_of(value)


def _name_classes(values: Iterable[Any]) -> tuple[list[str], dict[str, Any]]:
    """The name of each of some distinct values, and the value of each name."""
    names, classes = [], dict[str, Any]()
    for value in values:
        names.append(name := label_name(value))
        value = value.item() if isinstance(value, np.generic) else value
        if name and isinstance(first := classes.setdefault(name, value), str) != isinstance(value, str):
            raise UserError(f"the labels {first!r} and {value!r} would both be called {name!r}; use one type for both")
    return names, classes


def _from_cells(cells: Sequence[Any]) -> Labels:
    has_lists = any(issubclass(kind, _COLLECTIONS) for kind in set(map(type, cells)))
    flat: Iterable[Any] = cells
    offsets = np.arange(len(cells) + 1, dtype=np.int64)
    if has_lists:
        rows = [cell if isinstance(cell, _COLLECTIONS) else [cell] for cell in cells]
        flat, offsets = chain.from_iterable(rows), offsets_of(list(map(len, rows)))
    # The type is part of the key, because Python takes True and 1 for the same.
    places: dict[tuple[type, Any], int] = defaultdict(count().__next__)
    try:
        entries = np.fromiter((places[type(value), value] for value in flat), np.int32, offsets[-1])
    except TypeError as error:
        raise UserError(f"Unknown label type ({error}); give a label, or a flat list of labels, for each row") from None
    names, classes = _name_classes(value for _, value in places)
    id_of_name = dict(zip(classes, count()))
    ids = np.array([id_of_name.get(name, -1) for name in names], np.int32)[entries]
    widths = set(np.diff(offsets).tolist()) if classes.keys() in ({"0", "1"}, {"false", "true"}) else ()
    if len(widths) == 1 and max(widths) > 2:  # As lists of labels, these would repeat a label in every row.
        return read_labels(np.isin(ids, [id_of_name.get("1", -2), id_of_name.get("true", -2)]).reshape(len(cells), -1))
    label_rows = LabelRows(keep_entries(Ragged(offsets, ids), ids >= 0), list(classes))
    return Labels("lists" if has_lists else "single", label_rows, classes)


def _not_zero_or_one(row: int, column: Any, value: Any) -> UserError:
    return UserError(
        f"y has several columns, so it must be a 0/1 matrix with a column for each label, but row {row}, column "
        f"{column!r} holds {value!r:.40}. If its rows list their labels, pass a list of lists"
    )


def _rows_with_one(values: np.ndarray | list[Any], column: Any) -> np.ndarray:
    """The rows at which a column of a 0/1 matrix holds 1."""
    if isinstance(values, list) or values.dtype.kind not in "biuf":
        numbers = np.array(
            [value if isinstance(value, int | float | np.number | np.bool_) else np.nan for value in values]
        )
    else:
        numbers = values
    if (is_other := (numbers != 0) & (numbers != 1)).any():
        row = int(is_other.argmax())
        raise _not_zero_or_one(row, column, np.asarray(values, object)[row])
    return np.flatnonzero(numbers)


def _from_columns(columns: Mapping[Any, Any], num_rows: int) -> Labels:
    names, classes = _name_classes(columns)
    if len(classes) != len(names):
        raise UserError("the columns of y are the labels, so each needs a name of its own; rename them")
    rows_of_label = [_rows_with_one(plain_values(values), column) for column, values in columns.items()]
    rows = np.concatenate(rows_of_label)
    ids = np.repeat(np.arange(len(names), dtype=np.int32), list(map(len, rows_of_label)))
    by_row = Ragged(offsets_of(np.bincount(rows, minlength=num_rows)), ids[np.argsort(rows, kind="stable")])
    return Labels("matrix", LabelRows(by_row, names), classes)


def _from_sparse_matrix(y: Any) -> Labels:
    if y.ndim != 2 or y.shape[1] > MAX_LABELS:
        raise UserError(f"a sparse y needs two axes, and at most {MAX_LABELS:,} columns; its shape is {y.shape}")
    matrix = y.tocsr(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if (is_other := matrix.data != 1).any():
        entry = is_other.argmax()
        row = int(np.searchsorted(matrix.indptr, entry, side="right")) - 1
        raise _not_zero_or_one(row, int(matrix.indices[entry]), matrix.data[entry].item())
    rows = Ragged(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))
    return Labels("matrix", LabelRows(rows, None, y.shape[1]), {str(label): label for label in range(y.shape[1])})


def read_labels(y: Any) -> Labels:
    """Read the labels of some rows. `y` is not changed.

    Args:
        y: One of three forms. A label a row: a list, array, Series or single column of strings, whole numbers or
            bools. Any number of labels a row: a list or Series of lists, sets, tuples or arrays. A 0/1 matrix: a 2-D
            array, a scipy matrix, or a DataFrame whose column names are the labels.

    Example:
        >>> labels = read_labels([[7, 2], [], [2]])
        >>> labels.form, list(labels.rows), labels.classes
        ('lists', [['7', '2'], [], ['2']], {'7': 7, '2': 2})
    """
    if is_sparse_matrix(y):
        return _from_sparse_matrix(y)
    rows = as_rows(y, "y")
    if isinstance(rows, Frame):
        if len(rows.columns) == 1:
            return _from_cells(rows.cells(*rows.columns))
        if rows.columns:
            own_names = getattr(y, "column_names", y.columns)  # pandas also allows numbers as names.
            return _from_columns(dict(zip(own_names, rows.columns.values(), strict=True)), len(rows))
    elif isinstance(rows, list):
        return _from_cells([cell.tolist() if hasattr(cell, "tolist") else cell for cell in rows])
    elif rows.shape[1:] in ((), (1,)):
        return _from_cells(rows.ravel().tolist())
    elif rows.ndim == 2 and rows.shape[1]:
        labels = _from_columns(dict(enumerate(rows.T)), len(rows))
        return Labels("matrix", LabelRows(labels.rows.rows, None, rows.shape[1]), labels.classes)
    raise UserError(f"y must hold a label a row, lists of labels, or a 0/1 matrix; its shape is {np.shape(y)}")
