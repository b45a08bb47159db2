"""`Dataset`, which every data source returns and training takes, and its `Split`s."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.mapped import blocks
from topk_train.ragged import Ragged


@dataclass(frozen=True)
class Split:
    """The training, validation or test rows of a `Dataset`.

    Attributes:
        features: The encoder's input for each row.
        labels: Each row's true label ids, which are distinct. A row may have none.
        p: Each row's true label distribution, as ids with probabilities. Only generated data knows it.
        texts: Each row's raw text, if it has one.
        ids: Each row's own id, if its file gave any: a string, a number, or None for a row without one. Otherwise
            its place in the input, counted from 0. None means that this is its place in the split.
        excluded: The label ids that must not be ranked for each row, such as the items that a user has seen.
    """

    features: Features
    labels: Ragged
    p: Ragged | None = None
    texts: Sequence[str] | None = None
    ids: Sequence[Any] | np.ndarray | None = None
    excluded: Ragged | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Split":
        """The rows at these integer positions, in that order."""
        if self.ids is None or isinstance(self.ids, np.ndarray):
            ids = (rows if self.ids is None else self.ids[rows]).tolist()
        else:
            ids = [self.ids[row] for row in rows]
        return Split(
            self.features.take(rows),
            self.labels.take(rows),
            None if self.p is None else self.p.take(rows),
            None if self.texts is None else [self.texts[row] for row in rows],
            ids,
            None if self.excluded is None else self.excluded.take(rows),
        )


@dataclass(frozen=True)
class Dataset:
    """Featurised rows, split for training, with their labels' names and the featuriser that a model keeps.

    `from_arrays`, `from_torch` and `load_files` make one.

    Attributes:
        kind: What the features are: bags for "text" and "sparse" (which includes mixed columns), and an array for
            "dense", "image" and "tensor".
        train: The rows to train on.
        val: The rows that choose the best checkpoint and calibrate the probabilities.
        test: The rows for the final metrics, if there are any.
        num_labels: Label ids lie in [0, num_labels). In `val` and `test`, a label that the model cannot know has a
            larger id; it is never predicted, and counts as a miss.
        num_features: The range of the bags' ids, or else the size of the array's second axis.
        featurizer: Turns new raw inputs into features like these.
        fingerprint: Changes with the content or the split, and not with paths or times. A resumed run checks it.
        label_names: Each label's name, by id. None if every label's name is its id.
        label_texts: A description of each label, if any were given.
        label_features: The features of `label_texts`.

    Example:
        >>> from topk_train.data.in_memory import from_arrays
        >>> rows = (["green tea", "blue ink", "black tea"], ["tea", "ink", "tea"])
        >>> dataset = from_arrays(*rows, validation=rows)
        >>> dataset.label_names, dataset.train.labels.ids.tolist(), dataset.label_counts.tolist()
        (['ink', 'tea'], [1, 0, 1], [1, 2])
    """

    kind: Literal["text", "sparse", "dense", "image", "tensor", "history"]
    train: Split
    val: Split
    test: Split | None
    num_labels: int
    num_features: int
    featurizer: Featurizer
    fingerprint: str
    label_names: Sequence[str] | None = None
    label_texts: Sequence[str] | None = None
    label_features: Features | None = None

    @property
    def reading(self) -> dict[str, Any] | None:
        """How the files were read, as JSON. The featuriser keeps it, so that a model reads later files alike."""
        return getattr(self.featurizer, "read_options", None) or None

    @property
    def train_rows(self) -> int:
        """The number of rows that `label_counts` counts. In an update, both include those of earlier runs."""
        return len(self.train)

    @cached_property
    def label_counts(self) -> np.ndarray:
        """The number of training rows of each label, shape (num_labels,)."""
        counts = np.zeros(self.num_labels, np.int64)
        for ids in blocks(self.train.labels.ids):
            np.add.at(counts, ids, 1)
        return counts
