"""Many strings in two arrays, which can be memory-mapped."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from topk_train.data.rows import offsets_of

_BATCH = 8192


class Texts(Sequence[str]):
    """A compact, read-only list of strings. String i is the UTF-8 in `data[offsets[i]:offsets[i + 1]]`.

    Example:
        >>> Texts.of(["tea", "thé", ""])[1:]
        ['thé', '']
    """

    def __init__(self, offsets: np.ndarray, data: np.ndarray) -> None:
        self.offsets, self.data = offsets, data

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        encoded = [string.encode("utf-8", "replace") for string in strings]  # JSON can spell half a surrogate pair.
        return cls(offsets_of(list(map(len, encoded))), np.frombuffer(b"".join(encoded), np.uint8))

    @classmethod
    def join(cls, parts: Sequence["Texts"]) -> Self:
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(offsets_of(lengths), np.concatenate([part.data for part in parts]))

    def select(self, keep: np.ndarray) -> Self:
        """The strings where the boolean `keep` is true."""
        lengths = np.diff(self.offsets)
        return type(self)(offsets_of(lengths[keep]), self.data[np.repeat(keep, lengths)])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.data[self.offsets[rows] : self.offsets[rows + 1]].tobytes().decode()
        if rows.step != 1 or not rows:
            return [self[row] for row in rows]
        offsets = self.offsets[rows.start : rows.stop + 1]
        data = self.data[offsets[0] : offsets[-1]].tobytes()
        return [data[start:stop].decode() for start, stop in pairwise((offsets - offsets[0]).tolist())]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _BATCH):
            yield from self[start : start + _BATCH]
