"""Label names: stored as one JSON string a line, read through a memory map, and looked up by name."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from topk_train.data.reading.formats.label_cells import clean_name

MAX_ID_DIGITS = 18  # A longer number overflows int64, so it cannot be a label's id.


def write_label_names(path: Path, names: Iterable[str]) -> np.ndarray:
    """Write the names, and return the byte offsets of their lines and of the file's end, shape (labels + 1,)."""
    with path.open("wb") as file:
        line_sizes = np.fromiter((file.write(orjson.dumps(str(name)) + b"\n") for name in names), np.int64)
    return np.concatenate([[0], np.cumsum(line_sizes)])


class LabelNames(Sequence[str]):
    """The names in a file of `write_label_names`, as a sequence.

    A name is decoded when it is asked for, so that millions of labels cost neither load time nor memory.
    """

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

    def __getstate__(self) -> dict[str, Any]:
        # A memory map cannot be pickled, and its file may be gone when the copy is used, so the copy gets the bytes.
        return {**vars(self), "_text": self._text[:]}


class LabelLookup:
    """Finds a label's id by its name. As in training files, surrounding space and Unicode composition do not count.

    Args:
        names: The name of each label, or None if a label's name is its id in decimal.
        num_labels: The number of labels.

    Example:
        >>> lookup = LabelLookup(["tea", "thé"], 2)
        >>> lookup.id_of(" the\\u0301 "), lookup.id_of("coffee")
        (1, None)
    """

    def __init__(self, names: Sequence[str] | None, num_labels: int) -> None:
        self._names, self._num_labels = names, num_labels

    def id_of(self, name: str) -> int | None:
        """The label's row in the model's table, or None if the model lacks it."""
        if self._names is None:
            return self._id_of_number(clean_name(name))
        ids = self._ids_by_name
        return ids[name] if name in ids else ids.get(clean_name(name))

    def _id_of_number(self, name: str) -> int | None:
        is_number = name.isascii() and name.isdigit() and len(name) <= MAX_ID_DIGITS and str(int(name)) == name
        return int(name) if is_number and int(name) < self._num_labels else None

    @cached_property
    def _ids_by_name(self) -> dict[str, int]:
        ids = {name: label for label, name in enumerate(self._names or ())}
        # Names that came from folders or from Python may never have been cleaned. An exact match still wins.
        cleaned = {clean: label for name, label in ids.items() if (clean := clean_name(name)) not in ids}
        ids.update(cleaned)
        return ids
