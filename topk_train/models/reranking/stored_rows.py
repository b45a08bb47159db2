"""The part of the training rows that the second stage keeps: their heaviest features, within a bound on them all."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.features import LARGE_BYTES
from topk_train.data.rows import join_rows
from topk_train.models.reranking.sparse_search import heaviest
from topk_train.ragged import Ragged

MOST_FEATURES, LEAST_FEATURES = 96, 32  # Of a row. Its lighter features seldom change which rows are nearest.
USUAL_ENTRIES = 2**22  # Of all rows, at 5 bytes each. Past that, rows get shorter.
MOST_ROWS = 2**20
MOST_ROWS_OF_LARGE_DATA = 2**19  # Data that may not fit in memory is often run under a tight limit.
ENTRIES_PER_PASS = 2**22


def spread_places(num_rows: int, most: int = MOST_ROWS) -> np.ndarray:
    """The places of all rows, or of evenly spaced ones if they are too many to keep."""
    count = min(num_rows, most)
    return np.arange(count) * num_rows // count


@dataclass(frozen=True)
class StoredRows:
    """The kept part of some training rows."""

    places: np.ndarray  # In the training split.
    bags: Ragged  # With int8 weights.
    labels: Ragged

    @classmethod
    def of(cls, dataset: Dataset) -> Self | None:
        """None unless the rows are weighted bags. Bags without weights are a transformer's tokens."""
        bags = dataset.train.features.bags
        if bags is None or bags.values is None:
            return None
        is_large = dataset.train.features.nbytes >= LARGE_BYTES
        places = spread_places(len(bags), MOST_ROWS_OF_LARGE_DATA if is_large else MOST_ROWS)
        length = min(MOST_FEATURES, max(LEAST_FEATURES, USUAL_ENTRIES // len(places)))
        passes = np.array_split(places, min(len(places), int(bags.offsets[-1]) // ENTRIES_PER_PASS + 1))
        taken = (dataset.train.features.take(rows).bags for rows in passes)  # It unmaps a large file behind it.
        kept = join_rows([heaviest(part, length) for part in taken if part is not None])
        return cls(places, kept, dataset.train.labels.take(places))
