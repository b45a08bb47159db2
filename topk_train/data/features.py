"""`Features`, which a featuriser makes of raw inputs and an encoder reads."""

from dataclasses import dataclass

import numpy as np

from topk_train.ragged import Ragged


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

    def take(self, rows: np.ndarray) -> "Features":
        """The rows at these integer positions, in that order."""
        bags = None if self.bags is None else self.bags.take(rows)
        return Features(bags, None if self.dense is None else self.dense[rows])
