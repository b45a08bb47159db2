"""Label names on disk: one JSON string a line, read through a memory map."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson


def write_label_names(path: Path, names: Iterable[str]) -> np.ndarray:
    """Write the names, and return the offsets of their lines and of the file's end."""
    with path.open("wb") as file:
        sizes = np.fromiter((file.write(orjson.dumps(str(name)) + b"\n") for name in names), np.int64)
    return np.concatenate([[0], np.cumsum(sizes)])


class LabelNames(Sequence[str]):
    """Decodes a name when it is asked for, so that millions of labels cost neither load time nor memory."""

    def __init__(self, path: Path, offsets: np.ndarray) -> None:
        with path.open("rb") as file:
            self._text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._starts, self._stops = offsets[:-1], offsets[1:]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[label] for label in range(len(self))[index]]
        return orjson.loads(self._text[self._starts[index] : self._stops[index]])

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
