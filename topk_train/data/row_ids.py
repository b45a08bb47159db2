"""The ids that a file gives its rows, stored compactly."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from topk_train.data.texts import Texts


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
        return cls(**vars(Texts.of(map(json.JSONEncoder(default=str).encode, ids))))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        spelled = Texts(self.offsets, self.data)[index]
        return json.loads(spelled if isinstance(spelled, str) else f"[{','.join(spelled)}]")
