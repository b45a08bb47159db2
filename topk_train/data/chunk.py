"""`Chunk`: rows that have been read, from a file or from memory, and not yet featurised."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any, Self, TypeAlias

import numpy as np

from topk_train.data.column_rows import ColumnRows
from topk_train.data.rows import join_rows, offsets_of, slice_rows
from topk_train.data.tensor_rows import TensorRows
from topk_train.ragged import Ragged


@dataclass(frozen=True)
class SparseRows(Sequence[dict[int, float]]):
    """Rows of sparse features, with the ids as their source has them. A row reads as `{id: value}`."""

    rows: Ragged
    index_base: int | None = None  # None: the featuriser's
    width: int = 0  # the feature count that the file declares, if it does

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return SparseRows(self.rows.take(np.asarray(rows, np.int64)), self.index_base, self.width)
        row = slice_rows(self.rows, rows, rows + 1)
        assert row.values is not None
        return dict(zip(row.ids.tolist(), row.values.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class LabelRows(Sequence[list[str]]):
    """Each row's label names. They are stored as ids into `names`; without `names`, an id is its own name.

    Example:
        >>> labels = LabelRows.of([["tea", "hot"], [], ["tea"]])
        >>> labels[2], labels.names, labels.rows.ids.tolist()
        (['tea'], ['tea', 'hot'], [0, 1, 0])
    """

    rows: Ragged
    names: Sequence[str] | None = None
    declared: int = 0  # the label count that the file declares, if it does

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]]) -> Self:
        index: dict[str, int] = defaultdict(count().__next__)
        ids = np.fromiter(map(index.__getitem__, chain.from_iterable(rows)), np.int32)
        return cls(Ragged(offsets_of(list(map(len, rows))), ids), list(index))

    @classmethod
    def join(cls, parts: Sequence["LabelRows"]) -> Self:
        """The rows of all `parts`, with one list of names."""
        declared = max(part.declared for part in parts)
        if all(part.names is None or not len(part.rows.ids) for part in parts):
            return cls(join_rows([part.rows for part in parts]), None, declared)
        index: dict[str, int] = defaultdict(count().__next__)
        renumbered = []
        for part in parts:
            names, places = part.distinct()
            ids = np.fromiter(map(index.__getitem__, names), np.int32, len(names))
            renumbered.append(Ragged(part.rows.offsets, ids[places]))
        return cls(join_rows(renumbered), list(index), declared)

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The names in use, and each entry's place among them."""
        used, places = np.unique(self.rows.ids, return_inverse=True)
        return list(map(str if self.names is None else self.names.__getitem__, used.tolist())), places

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return LabelRows(self.rows.take(np.asarray(rows, np.int64)), self.names, self.declared)
        return next(iter(LabelRows(slice_rows(self.rows, rows, rows + 1), self.names)))

    def __iter__(self) -> Iterator[list[str]]:
        flat = list(map(str if self.names is None else self.names.__getitem__, self.rows.ids.tolist()))
        return (list(dict.fromkeys(flat[start:stop])) for start, stop in pairwise(self.rows.offsets.tolist()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


RawInputs: TypeAlias = Sequence[str] | SparseRows | np.ndarray | ColumnRows | TensorRows


def kind_of(inputs: RawInputs) -> str:
    """The kind of featuriser that takes these inputs: text, sparse, dense, columns or tensor."""
    if isinstance(inputs, ColumnRows):
        return "columns"
    if isinstance(inputs, TensorRows):
        return "tensor"
    return "sparse" if isinstance(inputs, SparseRows) else "dense" if isinstance(inputs, np.ndarray) else "text"


def no_labels(num_rows: int) -> LabelRows:
    """Rows that have no label."""
    return LabelRows(Ragged(np.zeros(num_rows + 1, np.int64), np.zeros(0, np.int32)))


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows: their raw inputs and their labels."""

    inputs: RawInputs  # what `Featurizer.transform` takes
    labels: LabelRows
    ids: list[Any] | None = None  # a string or a number for each row, or None where a row has none
    keys: list[Any] | None = None  # the values of `Request.key_column`

    def __len__(self) -> int:
        return len(self.labels)

    def pieces(self, max_rows: int) -> Iterable["Chunk"]:
        """The same rows, in chunks of 1 to `max_rows`."""
        if len(self) <= max_rows:
            return [self] if len(self) else []
        return (self._part(slice(start, start + max_rows)) for start in range(0, len(self), max_rows))

    def _part(self, rows: slice) -> "Chunk":
        return Chunk(self.inputs[rows], self.labels[rows], self.ids and self.ids[rows], self.keys and self.keys[rows])
