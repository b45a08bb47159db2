"""What a featuriser gives an encoder."""

from dataclasses import dataclass

import numpy as np

from topk_train.ragged import Ragged


@dataclass(frozen=True)
class Features:
    """An encoder's input for some rows: weighted bags of feature ids, a dense array, or both."""

    bags: Ragged | None = None
    dense: np.ndarray | None = None  # float32 (rows, width), or uint8 images (rows, height, width, 3)

    def __len__(self) -> int:
        return len(self.bags) if self.bags is not None else 0 if self.dense is None else len(self.dense)

    def take(self, rows: np.ndarray) -> "Features":
        return Features(
            None if self.bags is None else self.bags.take(rows), None if self.dense is None else self.dense[rows]
        )
