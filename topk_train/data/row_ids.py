"""The ids that a file gives its rows, stored compactly."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from topk_train.data.texts import Texts

_BATCH = 8192
_PLAIN_TYPES = (str, int, float, type(None))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.integer | np.floating) else str(value)


class RowIds(Sequence[Any]):
    """A read-only list of strings, numbers and Nones, which can be memory-mapped. Each is stored as its JSON.

    Example:
        >>> RowIds.of(["7", 7, None])[:]
        ['7', 7, None]
    """

    def __init__(self, offsets: np.ndarray, data: np.ndarray) -> None:
        self.offsets, self.data = offsets, data

    @classmethod
    def of(cls, ids: Iterable[Any]) -> Self:
        """Any other value, such as a date, is stored as its string."""
        plain = [each if isinstance(each, _PLAIN_TYPES) else _plain(each) for each in ids]
        return cls(**vars(Texts.of_words(json.dumps(plain, separators=("\n", ""))[1:-1].splitlines())))

    @classmethod
    def at(cls, ids: Sequence[Any] | np.ndarray | None, rows: np.ndarray) -> Self:
        """The ids at these integer positions. Where `ids` is None, a row's position is its id.

        Example:
            >>> rows = np.array([2, 0])
            >>> [RowIds.at(ids, rows)[:] for ids in (RowIds.of(["a", None, 7]), ["a", None, True], None)]
            [[7, 'a'], [True, 'a'], [2, 0]]
        """
        if isinstance(ids, RowIds):
            return cls(**vars(Texts(ids.offsets, ids.data).take(rows)))
        return cls.of(rows.tolist() if ids is None else (ids[row] for row in rows.tolist()))

    def select(self, keep: np.ndarray) -> Self:
        """The ids where the boolean `keep` is true."""
        return type(self)(**vars(Texts(self.offsets, self.data).select(keep)))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _BATCH):
            yield from json.loads(f"[{','.join(Texts(self.offsets, self.data).part(start, start + _BATCH).words())}]")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        spelled = Texts(self.offsets, self.data)[index]
        return json.loads(spelled if isinstance(spelled, str) else f"[{','.join(spelled)}]")
