"""The rows of a table that mixes text, category and number columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from topk_train.data.texts import Texts


@dataclass(frozen=True, eq=False)
class ColumnRows:
    """Cells that have been checked and converted, ready for `ColumnsFeaturizer`.

    Attributes:
        texts: Each row's text columns, joined by spaces. None if there is no text column.
        category_names: The names of the category columns.
        categories: Strings, shape (rows, category columns). A missing value is "".
        number_names: The names of the number columns.
        numbers: float64, shape (rows, number columns). A missing value is NaN.
    """

    texts: Texts | None
    category_names: Sequence[str]
    categories: np.ndarray
    number_names: Sequence[str]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """The rows in a slice, or those where a boolean mask is true."""
        texts = self.texts
        if texts is not None:
            texts = Texts.of(texts[rows]) if isinstance(rows, slice) else texts.select(rows)
        return replace(self, texts=texts, categories=self.categories[rows], numbers=self.numbers[rows])

    @staticmethod
    def join(parts: Sequence["ColumnRows"]) -> "ColumnRows":
        """The rows of all `parts`, which must have the same columns."""
        texts = [part.texts for part in parts if part.texts is not None]
        return replace(
            parts[0],
            texts=Texts.join(texts) if texts else None,
            categories=np.concatenate([part.categories for part in parts]),
            numbers=np.concatenate([part.numbers for part in parts]),
        )


def describe_columns(has_text: bool, category_names: Sequence[str], number_names: Sequence[str]) -> str:
    """A phrase for messages, which is the same for the same columns in any order."""
    parts = ["text"] if has_text else []
    for role, names in (("category", category_names), ("number", number_names)):
        if names:
            parts.append(f"the {role} columns {', '.join(sorted(names))}")
    return " and ".join(parts)
