"""The checked options of a prediction, and the reading of `exclude` and `only`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from topk_train.data.memory_labels import label_name
from topk_train.errors import UserError
from topk_train.models.reranking.source import RowContent

LabelList: TypeAlias = Iterable[Any] | Iterable[Iterable[Any]]
"""Label names that hold for every row, or one list of names for each row."""

LabelIds: TypeAlias = np.ndarray | list[np.ndarray]
"""Sorted, distinct label ids: one array for every row, or a list with an array for each row."""


@dataclass(frozen=True, slots=True, eq=False)
class Query:
    """The options of `Predictor.predict`, checked, with names turned into ids. `Predictor.query` makes one."""

    k: int
    excluded: LabelIds | None
    allowed: LabelIds | None
    probabilities: bool
    threshold: float | None
    variable_size: bool
    exact: bool
    explain: bool = False
    excludes_seen: bool = False  # Whether the items of a row's own history are excluded from its answer.

    def for_rows(self, num_rows: int, content: RowContent | None) -> Self:
        """This query as it applies to some encoded rows, with their seen items among the excluded."""
        self.check_rows(num_rows)
        if not self.excludes_seen or num_rows == 0:
            return self
        if content is None or content.bags is None:
            raise UserError("to exclude seen items, answer needs the array that encode returned; or set allow_repeats")
        # A history's features are its items, which are also the labels.
        pairs = ((content.bags.row(row), self.excluded_in(row)) for row in range(num_rows))
        excluded = [np.sort(seen) if listed is None else np.union1d(seen, listed) for seen, listed in pairs]
        return replace(self, excluded=excluded, excludes_seen=False)

    def check_rows(self, num_rows: int) -> None:
        """Raise `UserError` if there is a list for each row, but for another number of rows."""
        for option, ids in (("exclude", self.excluded), ("only", self.allowed)):
            if isinstance(ids, list) and len(ids) != num_rows:
                raise UserError(
                    f"{option} holds {len(ids)} lists for {num_rows} rows; give one list for each row, "
                    "or one flat list of labels for all rows"
                )

    def excluded_in(self, row: int) -> np.ndarray | None:
        """The ids that this row's answer must not hold, or None."""
        return self.excluded[row] if isinstance(self.excluded, list) else self.excluded

    def allowed_in(self, row: int) -> np.ndarray | None:
        """The only ids that this row's answer may hold, or None for no such limit."""
        return self.allowed[row] if isinstance(self.allowed, list) else self.allowed


def _is_collection(value: Any) -> bool:
    is_scalar_array = getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and not is_scalar_array


def _has_other_name(value: Any) -> bool:
    """Whether training names this label otherwise than `str` does: True is "true", and 3.0 is "3"."""
    return isinstance(value, bool | np.bool_) or (isinstance(value, float | np.floating) and float(value).is_integer())


def listed_label_ids(
    option: str, labels: LabelList, id_of: Callable[[str], int | None], ignore_unknown: bool
) -> LabelIds:
    """The ids of the labels that the user listed.

    Args:
        option: The option's name, for messages.
        labels: Names for every row, or one list of names for each row.
        id_of: Gives a name's id, or None if the model lacks it.
        ignore_unknown: Pass over such names, instead of raising `UserError`.

    Example:
        >>> listed_label_ids("exclude", [["b", "a"], []], {"a": 0, "b": 1}.get, False)
        [array([0, 1]), array([], dtype=int64)]
    """
    expected = "must be a list of labels, or one such list for each row"

    def ids_of(names: Iterable[Any], where: str) -> np.ndarray:
        ids = []
        for name in names:
            if not isinstance(name, str) and _is_collection(name):
                raise UserError(f"{option} {expected}; {where} holds {name!r:.80} in place of a label")
            label = id_of(str(name))
            if label is None and _has_other_name(name):
                label = id_of(label_name(name))
            if label is not None:
                ids.append(label)
            elif not ignore_unknown:
                raise UserError(f"{where}: the model has no label {name!r:.80}; mend the name, or set ignore_unknown")
        return np.unique(np.array(ids, np.int64))

    # Iterating over these would give column names or keys, which the user cannot have meant as labels.
    is_table = hasattr(labels, "columns") or (isinstance(labels, Mapping) and any(map(_is_collection, labels.values())))
    if is_table or not _is_collection(labels):
        raise UserError(f"{option} {expected}; got {type(labels).__name__} {labels!r:.80}")
    items = list(labels)
    if items and all(map(_is_collection, items)):
        return [ids_of(names, f"{option}[{row}]") for row, names in enumerate(items)]
    return ids_of(items, option)
