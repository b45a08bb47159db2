"""`Features`, which a featuriser makes of raw inputs and an encoder reads."""

from dataclasses import dataclass

import numpy as np

from topk_train.data.mapped import unmap
from topk_train.ragged import Ragged

LARGE_BYTES = 1 << 30  # Features of this size may not fit in memory, so they are read in ways that suit a disk.


@dataclass(frozen=True)
class Features:
    """An encoder's input for some rows: weighted bags of feature ids, a dense array, or both.

    Attributes:
        bags: Each row's feature ids, with their weights as the values.
        dense: float32 (rows, width), or uint8 images (rows, height, width, 3). For a torch dataset it is a
            `TensorRows` of any shape and type, of which `take` gives an array.

    Example:
        >>> features = Features(bags=Ragged.from_lists([[4, 7], [], [2]]))
        >>> len(features), features.take(np.array([2, 0])).bags.ids.tolist()
        (3, [2, 4, 7])
    """

    bags: Ragged | None = None
    dense: np.ndarray | None = None

    def __len__(self) -> int:
        rows = self.dense if self.bags is None else self.bags
        return 0 if rows is None else len(rows)

    @property
    def nbytes(self) -> int:
        """The size of the arrays. Rows that are made on demand have none."""
        arrays = [self.dense, *vars(self.bags).values()] if isinstance(self.bags, Ragged) else [self.dense]
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))

    def views(self, start: int, stop: int) -> list[np.ndarray]:
        """The parts of the arrays that hold the rows from `start` up to `stop`."""
        views = [self.dense[start:stop]] if isinstance(self.dense, np.ndarray) else []
        if self.bags is not None:
            offsets = self.bags.offsets[start : stop + 1]
            flat = [array[offsets[0] : offsets[-1]] for array in (self.bags.ids, self.bags.values) if array is not None]
            views += [offsets, *flat]
        return views

    def take(self, rows: np.ndarray) -> "Features":
        """The rows at these integer positions, in that order."""
        bags = None if self.bags is None else self.bags.take(rows)
        taken = Features(bags, None if self.dense is None else self.dense[rows])
        # Ascending rows are part of a pass, which will not come back to them.
        if len(rows) > 1 and self.nbytes >= LARGE_BYTES and (np.diff(rows) > 0).all():
            for view in self.views(int(rows[0]), int(rows[-1]) + 1):
                unmap(view)
        return taken
