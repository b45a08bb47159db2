"""The interface of a source of evidence."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.dataset import Dataset
from topk_train.models.reranking.sparse_search import heaviest
from topk_train.ragged import Ragged

QUERY_FEATURES = 256
Reasons = Iterator[tuple[int, int, dict[str, Any]]]


@dataclass(frozen=True)
class RowContent:
    """What the sources read of some rows: their bags of features and their texts, where they have them."""

    bags: Ragged | None = None
    texts: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.texts or ()) if self.bags is None else len(self.bags)

    @cached_property
    def queries(self) -> Ragged:
        """The bags' heaviest features, with the int8 weights that sparse search takes."""
        assert self.bags is not None
        return heaviest(self.bags, QUERY_FEATURES)

    def take(self, rows: np.ndarray) -> "RowContent":
        return RowContent(
            None if self.bags is None else self.bags.take(rows),
            None if self.texts is None else [self.texts[row] for row in rows.tolist()],
        )


class Findings(NamedTuple):
    """What a source found for some rows.

    Attributes:
        proposed: Label ids for the pool, shape (rows, n), padded with -1. `n` must not depend on the rows.
        evidence: Maps label ids of shape (rows, width) to numbers of shape (rows, width, columns). A row's labels
            are distinct and in the first stage's order. What it gives for the padding, -1, does not matter.
    """

    proposed: np.ndarray
    evidence: Callable[[np.ndarray], np.ndarray]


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

    def extended(self, new_rows: Dataset, all_rows: Dataset) -> Self:
        """The same source after an update. `all_rows` has the stored rows too, which lack their texts."""
        return self.for_fold(all_rows)

    @abstractmethod
    def look_up(self, rows: RowContent) -> Findings:
        """The proposals for `rows`, and the means to describe their pools."""

    def reasons(self, rows: RowContent, labels: np.ndarray, model_texts: Sequence[str] | None) -> Reasons:
        """What a user can be told about the (rows, n) `labels`, as (row, place in the row, JSON fields).

        `model_texts` are the labels' texts, or else their own strings.
        """
        yield from ()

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
