"""Translates between a model's label names and the values and form of the user's `y`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import column_or_1d

from topk_train.data.in_memory import Labels, read_labels
from topk_train.data.memory_labels import label_name
from topk_train.data.rows import offsets_of
from topk_train.errors import UserError

log = logging.getLogger(__name__)


def stack_indicator_rows(y: Any) -> Any:
    """`y` as an array if it is a 0/1 matrix written as a list of rows; any other `y` as it is.

    Read as lists of labels, such rows would all be drawn from the two labels 0 and 1, with repeats or with no choice.

    Example:
        >>> stack_indicator_rows([[0, 1], [1, 1]]).shape, stack_indicator_rows([[0, 1], [1]])
        ((2, 2), [[0, 1], [1]])
    """
    if not (isinstance(y, list | tuple) and y and all(isinstance(row, list | tuple | np.ndarray) for row in y)):
        return y
    with suppress(ValueError):  # The rows differ in length.
        matrix = np.array(y)
        if matrix.ndim == 2 and matrix.shape[1] > 1 and matrix.dtype.kind in "biuf" and np.isin(matrix, (0, 1)).all():
            return matrix
    return y


def read_targets(y: Any) -> Labels:
    """`read_labels`, with scikit-learn's rules: `y` is required, and a single label may not be missing."""
    if y is None:
        raise UserError("TopKClassifier requires y to be passed, but the target y is None")
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        y = column_or_1d(y, warn=True)
    labels = read_labels(y)
    if labels.form == "single" and (is_missing := labels.rows.rows.lengths == 0).any():
        raise UserError(
            f"y has no label in row {is_missing.argmax()} (it is NaN, None or empty); drop such rows, "
            "or give a list of labels for each row"
        )
    return labels


def _typed_like(name: str, example: Any) -> Any:
    """The value of a label that only its name is known of, in the type of `example` if the name can be read so."""
    with suppress(ValueError):
        if label_name(value := type(example)(name)) == name:
            return value
    return name


def _class_array(values: list[Any], y: Any) -> np.ndarray:
    """The values as an array, of the dtype of `y` where that holds them unchanged."""
    dtype = getattr(y, "dtype", None)
    if getattr(dtype, "kind", None) == "O" or len({isinstance(value, str) for value in values}) > 1:
        return np.array(values, object)
    classes = np.array(values)
    if isinstance(dtype, np.dtype) and dtype.kind == classes.dtype.kind != "U":
        return classes.astype(dtype) if np.array_equal(classes.astype(dtype), classes) else classes
    return classes if classes.tolist() == values else np.array(values, object)


def _without_rows(matrix: Any) -> Any:
    """An empty matrix with the type, dtypes and columns of the user's."""
    if sparse.issparse(matrix):
        return type(matrix)((1, 1), dtype=matrix.dtype)
    if hasattr(matrix, "iloc"):
        return matrix.iloc[:0].copy()
    if hasattr(matrix, "schema"):
        return matrix.clear() if hasattr(matrix, "clear") else matrix.schema.empty_table()
    return np.empty(0, np.asarray(matrix[:1] if hasattr(matrix, "shape") else matrix).dtype)


class TargetFormat:
    """Remembers how the labels were given in training, so that predictions come back in the same way.

    Args:
        y: The training labels, as the user gave them.
        labels: What `read_targets` made of them.
        model_names: The names of all the model's labels. Label texts or `init_from` may have added to those of `y`.
        earlier: The user's values of labels that an earlier `y` had, by name.

    Attributes:
        form: "single", "lists" or "matrix".
        classes: The user's value of each class: sorted, or in the order of a matrix's columns.
        values: Those values by name.
        names: The model's name for each of `classes`.
        other_names: The model's labels that have no column in the user's matrix, and so cannot be predicted.

    Example:
        >>> y = [[10, 2], [2]]
        >>> targets = TargetFormat(y, read_targets(y), ["2", "10"])
        >>> targets.classes, targets.like_y([["10"], ["2", "10"]])
        (array([ 2, 10]), [[10], [2, 10]])
    """

    def __init__(
        self, y: Any, labels: Labels, model_names: Sequence[str], earlier: Mapping[str, Any] | None = None
    ) -> None:
        self.form = labels.form
        values = dict(labels.classes)
        self.other_names = [name for name in model_names if name not in values]
        if self.form == "matrix":
            self.names, self._empty_matrix = list(values), _without_rows(y)
        else:
            example = next(iter(values.values()))
            values = {**(earlier or {}), **values}
            values = {name: values[name] if name in values else _typed_like(name, example) for name in model_names}
            self.names = sorted(values, key=lambda name: (isinstance(values[name], str), values[name]))
            self.other_names = []
        self.values = values
        self.classes = _class_array([values[name] for name in self.names], y if self.form == "single" else None)
        self._place_of = {name: place for place, name in enumerate(self.names)}

    def like_y(self, rows: Sequence[Sequence[str]], index: Any = None) -> Any:
        """Rows of label names, in the form and types that `y` had. A pandas DataFrame gets `index`."""
        places = np.array([self._place_of[name] for names in rows for name in names], np.int64)
        if self.form == "single":
            return self.classes[places]
        offsets = offsets_of([len(names) for names in rows])
        if self.form == "lists":
            values = self.classes[places].tolist()
            return [values[offsets[row] : offsets[row + 1]] for row in range(len(rows))]
        matrix = sparse.csr_array((np.ones(len(places), np.int8), places, offsets), (len(rows), len(self.names)))
        return self._like_training_matrix(matrix.sorted_indices(), index)

    def _like_training_matrix(self, matrix: Any, index: Any) -> Any:
        empty = self._empty_matrix
        if sparse.issparse(empty):
            return type(empty)(matrix.astype(empty.dtype))
        if isinstance(empty, np.ndarray):
            return matrix.toarray().astype(empty.dtype)
        if hasattr(empty, "iloc"):
            return type(empty)(matrix.toarray(), index, empty.columns).astype(empty.dtypes)
        columns = dict(zip(getattr(empty, "column_names", empty.columns), matrix.toarray().T, strict=True))
        make_frame = getattr(type(empty), "from_pydict", type(empty))  # Arrow's way, or else polars'.
        return make_frame(columns).cast(empty.schema)

    def true_names(self, y: Any) -> list[list[str]]:
        """Each row's label names. The columns of a matrix that does not name them are `classes`, in order."""
        labels = read_targets(stack_indicator_rows(y) if self.form == "matrix" else y)
        if labels.form == "matrix" and labels.rows.names is None:
            if len(labels.classes) != len(self.names):
                raise UserError(f"y has {len(labels.classes):,} columns, but the model has {len(self.names):,} classes")
            return [[self.names[int(column)] for column in columns] for columns in labels.rows]
        if labels.classes and self._place_of.keys().isdisjoint(labels.classes):
            log.warning("The model knows none of the labels in y, such as %r.", next(iter(labels.classes)))
        return list(labels.rows)
