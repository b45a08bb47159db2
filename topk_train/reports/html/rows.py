"""The rankings that the report looks at."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.metrics import find_hits
from topk_train.ragged import Ragged
from topk_train.training.callbacks.sample import Sample
from topk_train.training.shown_labels import shown_label

STAGE_NAMES = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class RankedRows:
    """A sample of the test rows, or else of the validation rows, with the model's ranking of each.

    `rows` are indices in `split`, and `ids` holds their best label ids, shape (rows, k or more).
    """

    dataset: Dataset
    split: Split
    stage: str
    k: int
    rows: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, sample: Sample, dataset: Dataset, split: Split, stage: str, k: int) -> "RankedRows":
        """Build from a run's `Sample`, keeping fewer rows if the rankings are long."""
        step = -(-sample.ids.size // 250_000)  # With a large k, fewer rows keep the report quick.
        return cls(dataset, split, stage, k, sample.rows[::step], sample.ids[::step])

    @cached_property
    def truth(self) -> Ragged:
        return self.split.labels.take(self.rows)

    @cached_property
    def hits(self) -> np.ndarray:
        return find_hits(self.ids, self.truth)

    def describe(self, count: int | None = None) -> str:
        """Name these rows, or `count` of them, for use in a sentence."""
        count, total, name = count or len(self.rows), len(self.split), STAGE_NAMES[self.stage]
        return f"all {total:,} {name} rows" if count == total else f"{count:,} evenly spaced {name} rows of {total:,}"

    def label_name(self, label: int) -> str:
        return shown_label(self.dataset, label)
