"""Many strings in two arrays, which can be memory-mapped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from topk_train.data.mapped import in_memory, row_ranges
from topk_train.data.rows import offsets_of

_BATCH = 8192
_BYTES_PER_PASS = 1 << 18  # Copying strings from here and there takes a position of eight bytes for each byte.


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
    def of_words(cls, words: Iterable[str]) -> Self:
        """The same as `of`, and several times quicker, for strings that hold no line break."""
        lines = np.frombuffer("\n".join([*words, ""]).encode("utf-8", "replace"), np.uint8)
        is_break = lines == ord("\n")
        ends = np.flatnonzero(is_break)
        return cls(np.concatenate([[0], ends - np.arange(len(ends))]), lines[~is_break])

    @classmethod
    def of_spans(cls, data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Self:
        """The strings `data[start:stop]`."""
        offsets = offsets_of(stops - starts)
        copied = np.empty(offsets[-1], np.uint8)
        for first, last in row_ranges(offsets, _BYTES_PER_PASS):
            shifts = (starts[first:last] - offsets[first:last]).repeat(stops[first:last] - starts[first:last])
            copied[offsets[first] : offsets[last]] = data[shifts + np.arange(offsets[first], offsets[last])]
        return cls(offsets, copied)

    @classmethod
    def join(cls, parts: Sequence["Texts"]) -> Self:
        lengths = np.concatenate([np.diff(part.offsets) for part in parts])
        return cls(offsets_of(lengths), np.concatenate([part.data for part in parts]))

    def select(self, keep: np.ndarray) -> Self:
        """The strings where the boolean `keep` is true."""
        lengths = np.diff(self.offsets)
        return type(self)(offsets_of(lengths[keep]), self.data[np.repeat(keep, lengths)])

    def take(self, rows: np.ndarray) -> Self:
        """The strings at these integer positions, in that order."""
        return self.of_spans(self.data, self.offsets[rows], self.offsets[rows + 1])

    def part(self, start: int, stop: int) -> Self:
        """The strings from `start` up to `stop`, in memory."""
        offsets = in_memory(self.offsets[start : stop + 1])
        return type(self)(offsets - offsets[0], in_memory(self.data[offsets[0] : offsets[-1]]))

    def words(self) -> list[str]:
        """The same as `list`, and several times quicker, for strings that hold no line break."""
        is_text = np.ones(len(self.data) + len(self), bool)
        is_text[self.offsets[1:] + np.arange(len(self))] = False
        lines = np.full(len(is_text), ord("\n"), np.uint8)
        lines[is_text] = self.data
        return lines.tobytes().decode().split("\n")[:-1]

    def has_any(self, is_marked: np.ndarray) -> np.ndarray:
        """Whether each string has a byte for which `is_marked` is true."""
        found = np.zeros(len(self), bool)
        found[self.offsets.searchsorted(np.flatnonzero(is_marked), side="right") - 1] = True
        return found

    def changed(self, is_chosen: np.ndarray, change: Callable[[str], str]) -> "Texts":
        """The strings, with `change` applied to those where `is_chosen` is true. None may hold a line break."""
        chosen, places = np.flatnonzero(is_chosen), np.arange(len(self))
        if not len(chosen):
            return self
        places[chosen] = len(self) + np.arange(len(chosen))
        return Texts.join([self, Texts.of_words(map(change, self.take(chosen).words()))]).take(places)

    def character_starts(self) -> np.ndarray:
        """Where each character starts in `data`, and where the last one ends."""
        return np.flatnonzero(np.append(self.data & 0xC0 != 0x80, True))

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
            yield from self.part(start, start + _BATCH)[:]
