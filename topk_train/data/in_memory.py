"""Datasets from texts, arrays, sparse matrices and frames that are held in memory."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from topk_train.data.assembly import FeatureOptions, KnownLabels, ModelStart, assemble, gather, sort_options
from topk_train.data.chunk import Chunk, LabelRows, RawInputs, kind_of
from topk_train.data.dataset import Dataset
from topk_train.data.memory_inputs import (
    as_rows,
    checked_rows,
    column_values,
    inputs_of_kind,
    is_sparse_matrix,
    model_inputs,
    training_inputs,
)
from topk_train.data.memory_labels import Labels, label_name, read_labels
from topk_train.data.reading.cells import is_missing
from topk_train.data.reading.label_checks import label_doubts
from topk_train.data.reading.options import ROLE_OPTIONS, ReadOptions
from topk_train.data.splitting import SplitOptions
from topk_train.data.summary import log_summary
from topk_train.errors import UserError

__all__ = ["OPTIONS", "Labels", "from_arrays", "model_inputs", "read_labels"]

# The `data.*` keys that mean something in memory.
OPTIONS = (
    *(field.name for group in (SplitOptions, FeatureOptions) for field in fields(group)),
    *ROLE_OPTIONS,
    "other_columns",
)


def known_labels(labels: Labels, label_texts: Any, is_update: bool = False) -> KnownLabels:
    """The labels that belong to the set even without a row: a matrix's columns, and those that have a text."""
    names = list(labels.classes) if labels.form == "matrix" and labels.rows.names is not None else []
    if label_texts is None:
        return KnownLabels(names)
    if hasattr(label_texts, "items"):  # A dict, or a pandas Series with the labels as its index.
        keys, texts = [label_name(label) for label, _ in label_texts.items()], [text for _, text in label_texts.items()]
        is_positional = bool(names) and not isinstance(label_texts, Mapping) and set(keys).isdisjoint(names)
    else:
        keys, texts, is_positional = [], list(as_rows(label_texts, "label_texts")), True  # type: ignore[arg-type]
    if labels.form == "matrix":
        names = list(labels.classes)
    if is_positional:
        keys = names or [str(number) for number in range(len(texts))]
        if len(keys) != len(texts) or not labels.classes.keys() <= set(keys):
            raise UserError(
                f"label_texts lists {len(texts):,} texts, so y must be a 0/1 matrix with as many columns, or hold "
                "label numbers below that; otherwise pass a dict from each label to its text"
            )
    if "" in keys or len(set(keys)) < len(keys):
        raise UserError("label_texts has a missing label, or the same label twice; give each label one text")
    for key, text in zip(keys, texts, strict=True):
        if not (isinstance(text, str) or is_missing(text)):
            raise UserError(f"label_texts: the text of {key!r} must be a string, but got {text!r:.60}")
    given = {key: text.strip() if isinstance(text, str) else "" for key, text in zip(keys, texts, strict=True)}
    known = KnownLabels([*names, *keys], given)
    if not is_update:  # An update may give texts only for the labels that it adds.
        known.check_texts(labels.rows, "label_texts", "use the labels of y as its keys")
    return known


def held_out_labels(y: Any, training: Labels) -> LabelRows:
    """The labels of validation or test rows. A matrix without column names has the training matrix's columns."""
    labels = read_labels(y)
    if labels.form == training.form == "matrix" and labels.rows.names is None:
        if len(labels.classes) != len(training.classes):
            raise UserError(f"y has {len(labels.classes):,} columns, but {len(training.classes):,} in training")
        return replace(labels.rows, names=training.rows.names)
    return labels.rows


def _chunk(inputs: RawInputs, labels: LabelRows, keys: list[Any] | None = None) -> Chunk:
    if len(inputs) != len(labels):
        raise UserError(f"X has {len(inputs):,} rows, but y has {len(labels):,}; they must match")
    if len(labels.rows.ids) == 0:
        raise UserError("no row has a label" if len(labels) else "there are no rows; at least one is needed")
    return Chunk(inputs, labels, keys=keys)


def from_arrays(
    X: Any,
    y: Any,
    *,
    validation: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | None = None,
    label_texts: Any = None,
    start: ModelStart | None = None,
    **options: Any,
) -> Dataset:
    """Split and featurise rows that are held in memory, as `load_files` does with files.

    Nothing is written, and neither `X` nor `y` is changed.

    Args:
        X: The inputs: a list, array or Series of texts; a scipy sparse matrix; a 2-D array, tensor or list of lists;
            a list of `{feature id: value}`; or a table, which is a pandas or polars DataFrame, an Arrow table or a
            list of records. A table may mix text, category and number columns.
        y: A label a row, lists of labels, or a 0/1 matrix; see `read_labels`.
        validation: `(X, y)` of the validation rows. By default, some training rows are set aside.
        test: `(X, y)` of the test rows.
        label_texts: A dict or Series from label to text, or texts in the order of a 0/1 matrix's columns.
        start: A trained model to continue from, whose labels and features keep their ids.
        **options: The fields of `SplitOptions` and `FeatureOptions`. For a table, also `text_columns`,
            `category_columns` and `number_columns`; other columns get the role that suits their values, unless
            `other_columns="ignore"`.

    Example:
        >>> dataset = from_arrays(["green tea", "black tea", "blue ink", "red ink"], ["tea", "tea", "ink", "ink"])
        >>> dataset.kind, dataset.label_names, len(dataset.train), len(dataset.val)
        ('text', ['ink', 'tea'], 3, 1)
    """
    if unknown := sorted(set(options).difference(OPTIONS)):
        raise UserError(f"data in memory has no option {', '.join(unknown)}; its options are {', '.join(OPTIONS)}")
    reading, splitting, featurizing = sort_options(options, ReadOptions, SplitOptions, FeatureOptions)
    if validation is not None and splitting.key_column:
        raise UserError("group_column and time_column choose the validation rows, so they cannot go with validation")
    labels = read_labels(y)
    if start is None:
        inputs, reading = training_inputs(X, reading, splitting.key_column)
        kind, width = kind_of(inputs), inputs.shape[1] if isinstance(inputs, np.ndarray) else None
    else:
        reading = reading.for_model(start.featurizer)
        kind, width = start.featurizer.kind, getattr(start.featurizer, "width", None)

    def like_training(rows: Any) -> RawInputs:
        return checked_rows(inputs_of_kind(rows, kind, reading, width), reading.index_base or 0)

    def held_out(name: str, pair: Any) -> Chunk | None:
        if pair is None:
            return None
        if is_sparse_matrix(pair) or not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise UserError(f"{name} must be a pair (X, y), but got {type(pair).__name__}")
        try:
            chunk = _chunk(like_training(pair[0]), held_out_labels(pair[1], labels))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        return gather([(name, chunk)], like=train)

    keys = column_values(X, splitting.key_column, "group_column or time_column") if splitting.key_column else None
    train = gather([("X", _chunk(inputs if start is None else like_training(X), labels.rows, keys))])
    dataset = assemble(
        train,
        held_out("validation", validation),
        held_out("test", test),
        known=known_labels(labels, label_texts, is_update=start is not None),
        splitting=splitting,
        featurizing=featurizing,
        read_options=reading.remembered(),
        start=start,
    )
    log_summary(dataset, label_doubts(dataset, is_update=start is not None))
    return dataset
