"""What every data source yields: inputs, a set of true labels per row, and the true p where it is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.ragged import Ragged


@dataclass(frozen=True)
class Split:
    features: Features
    labels: Ragged  # distinct ids per row; a row may have none
    p: Ragged | None = None  # the true label distribution: ids with probabilities
    texts: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Split":
        return Split(
            self.features.take(rows),
            self.labels.take(rows),
            None if self.p is None else self.p.take(rows),
            None if self.texts is None else [self.texts[row] for row in rows],
        )


@dataclass(frozen=True)
class Dataset:
    """Label ids lie in [0, num_labels), except that `val` and `test` give larger ids to labels the model cannot know.

    Such a label is never predicted, and counts as a miss.
    """

    kind: Literal["text", "sparse", "dense", "image", "tensor"]
    train: Split
    val: Split
    test: Split | None
    num_labels: int
    num_features: int  # the range of the bags' ids, or else the size of the dense array's second axis
    featurizer: Featurizer
    fingerprint: str  # changes with the content or the split, and not with paths or times
    label_names: Sequence[str] | None = None  # None: a label's name is its id
    label_texts: Sequence[str] | None = None
    label_features: Features | None = None  # the label texts, featurised

    @cached_property
    def label_counts(self) -> np.ndarray:
        """Training rows per label."""
        return np.bincount(self.train.labels.ids, minlength=self.num_labels)
