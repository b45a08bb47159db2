"""The interface of a source of evidence."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.dataset import Dataset
from topk_train.ragged import Ragged


@dataclass(frozen=True)
class RowContent:
    """What the sources read of some rows: their bags of features and their texts, where they have them."""

    bags: Ragged | None = None
    texts: Sequence[str] | None = None

    def take(self, rows: np.ndarray) -> "RowContent":
        return RowContent(
            None if self.bags is None else self.bags.take(rows),
            None if self.texts is None else [self.texts[row] for row in rows.tolist()],
        )


class Findings(NamedTuple):
    """What a source found for some rows.

    Attributes:
        proposed: Label ids for the pool, shape (rows, n), padded with -1. `n` must not depend on the rows.
        evidence: Maps pairs, given as ascending row numbers and their label ids, to a (pairs, columns) array.
    """

    proposed: np.ndarray
    evidence: Callable[[np.ndarray, np.ndarray], np.ndarray]


class Source(ABC):
    """Proposes labels for a row, and describes any label of the pool by a few numbers.

    A subclass lives in `topk_train/models/reranking/sources/<kind>.py`, which names it `SOURCE`. If it is a dataclass
    of arrays and `Ragged` rows, it is saved and loaded as it stands. What it finds for a row must not depend on the
    other rows of the batch, and its work for a row must not grow with the training set.
    """

    kind: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]  # The names of the numbers that describe a label.
    holds_rows: ClassVar[bool] = False  # Whether a training row's features can be read back from it.

    @classmethod
    @abstractmethod
    def build(cls, dataset: Dataset) -> Self | None:
        """The source for `dataset.train`, or None if the data gives it nothing to work with."""

    def for_fold(self, fold: Dataset) -> Self:
        """The same source, for a dataset that has only some of its training rows."""
        return cast(Self, self.build(fold))

    @abstractmethod
    def look_up(self, rows: RowContent) -> Findings:
        """The proposals for `rows`, and the means to describe their pools."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Write files into the existing `folder` (no pickle), and return JSON options for `load`."""
        save_arrays(self, folder)
        return {}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        return load_arrays(cls, folder)


def save_arrays(holder: Any, folder: Path, prefix: str = "") -> None:
    """Write each array of a dataclass, and of the dataclasses in it, as `<prefix><field>.npy`."""
    for field in fields(holder):
        value = getattr(holder, field.name)
        if isinstance(value, np.ndarray):
            np.save(folder / f"{prefix}{field.name}.npy", value, allow_pickle=False)
        elif value is not None:
            save_arrays(value, folder, f"{prefix}{field.name}.")


def load_arrays(holder_class: Any, folder: Path, prefix: str = "") -> Any:
    """The dataclass that `save_arrays` wrote, with its arrays memory-mapped."""
    values = {}
    for field in fields(holder_class):
        path = folder / f"{prefix}{field.name}.npy"
        if hasattr(field.type, "__dataclass_fields__"):
            values[field.name] = load_arrays(field.type, folder, f"{prefix}{field.name}.")
        elif field.default is not None or path.exists():
            values[field.name] = load_array(path)
    return holder_class(**values)
