"""The inputs of a torch dataset, fetched when a batch needs them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from topk_train.errors import UserError


def to_numpy(value: Any) -> np.ndarray:
    """A tensor, an array or nested lists as an array. bfloat16, which NumPy lacks, becomes float32."""
    if hasattr(value, "detach"):
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    return np.asarray(value)


@dataclass(frozen=True, eq=False)
class TensorRows:
    """Stands in for an array of shape (rows, *row_shape). Indexing it fetches those rows anew and stacks them.

    Attributes:
        source: A map-style dataset of `(input, labels)`.
        items: The index in `source` of each row.
        row_shape: The shape of every input.
        dtype: The type of every input.
        digest: A hash of the inputs if they are known to be fixed, and otherwise "".
    """

    source: Any
    items: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype
    digest: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.items), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: Any) -> np.ndarray:
        items = self.items[rows]
        batch = np.empty((items.size, *self.row_shape), self.dtype)
        for place, item in enumerate(items.ravel().tolist()):
            batch[place] = self.checked(self.source[item][0], item)
        return batch if items.ndim else batch[0]

    def checked(self, value: Any, item: int) -> np.ndarray:
        """The input of an item as an array, if it has the shape and the type of the others."""
        array = to_numpy(value)
        if (array.shape, array.dtype) != (self.row_shape, self.dtype):
            raise UserError(
                f"item {item} is {array.dtype} of shape {array.shape}, but the first is {self.dtype} of shape "
                f"{self.row_shape}; resize or pad all inputs to one shape and type"
            )
        return array

    def select(self, keep: np.ndarray) -> Self:
        """The rows where the boolean `keep` is true, without fetching any."""
        return replace(self, items=self.items[keep])
