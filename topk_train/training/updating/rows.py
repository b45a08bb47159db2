"""The rows of an update: which are new, which may validate, and which old ones are trained on again."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.split_texts import as_texts
from topk_train.data.rows import join_rows
from topk_train.data.texts import Texts
from topk_train.inference.saved_model import SavedModel
from topk_train.ragged import Ragged
from topk_train.training.updating.memory import has_input_among

log = logging.getLogger(__name__)

SAMPLE_ROWS, SAMPLE_ENTRIES = 2000, 2**19  # At most 4 MB.


@dataclass(frozen=True)
class UpdateDataset(Dataset):
    """The rows that an update trains on, with the counts of every run so far."""

    all_label_counts: np.ndarray = field(kw_only=True)
    all_rows: int = field(kw_only=True)

    @classmethod
    def of(cls, new_rows: Dataset, train: Split, start: SavedModel) -> Self:
        """A dataset that trains on `train`, and counts the rows of `start` and of `new_rows.train`."""
        counts = new_rows.label_counts.copy()
        counts[: len(start.label_counts)] += start.label_counts
        all_rows = start.train_rows + int(np.count_nonzero(new_rows.train.labels.lengths))
        parts = {part.name: getattr(new_rows, part.name) for part in fields(Dataset)}
        parts["train"] = train
        return cls(**parts, all_label_counts=counts, all_rows=all_rows)

    @property
    def label_counts(self) -> np.ndarray:  # type: ignore[override]
        return self.all_label_counts

    @property
    def train_rows(self) -> int:
        return self.all_rows


def rows_of(split: Split, is_wanted: np.ndarray) -> Split:
    """The rows where `is_wanted`. A run needs a row in each split, so one without labels stands in for none."""
    if is_wanted.all():
        return split
    if is_wanted.any():
        return split.take(np.flatnonzero(is_wanted))
    first, nothing = split.take(np.zeros(1, np.int64)), Ragged.from_lists([[]])
    bags = first.features.bags
    features = (
        first.features if bags is None or bags.values is None else Features(replace(nothing, values=bags.values[:0]))
    )
    return replace(first, features=features, labels=nothing, texts=first.texts and [""], ids=[None])


def unseen_validation_rows(keys: np.ndarray, trained: np.ndarray, reranked: np.ndarray) -> tuple[np.ndarray, bool]:
    """A mask of the validation rows that may stay, and whether they can also measure the second stage.

    Args:
        keys: Those of the validation rows.
        trained: Those of the rows that the first stage has trained on.
        reranked: Those of the rows that a second stage, which the run keeps, was fitted to.
    """
    suits_first = ~has_input_among(keys, trained)
    suits_both = suits_first & ~has_input_among(keys, reranked)
    if not suits_first.any():
        log.warning("No validation row is left that the model has not trained on, so this run has no val/ figures.")
    elif not suits_both.any():
        log.warning("The second stage was fitted to these validation rows, so the val/ figures are the first stage's.")
        return suits_first, False
    elif not suits_both.all():
        log.info(
            "%s of %s validation rows are left out: the model has trained on them.", (~suits_both).sum(), len(keys)
        )
    return suits_both, bool(suits_both.any())


def _joined(parts: Sequence[Split]) -> Split:
    """The rows of several splits. The rows that a model keeps have no texts, so theirs are empty."""
    bags = [part.features.bags for part in parts if part.features.bags is not None]
    dense = [part.features.dense for part in parts if part.features.dense is not None]
    features = Features(join_rows(bags) if bags else None, np.concatenate(dense) if dense else None)
    texts = parts[0].texts and Texts.join([as_texts(part.texts or [""] * len(part)) for part in parts])
    return Split(features, join_rows([part.labels for part in parts]), texts=texts)


def _some_of(split: Split, count: int, rng: np.random.Generator) -> Split:
    rows = np.sort(rng.choice(len(split), min(count, len(split)), replace=False))
    return Split(split.features.take(rows), split.labels.take(rows))


def with_old_rows(train: Split, is_new: np.ndarray, kept: Split | None, wanted: int, rng: np.random.Generator) -> Split:
    """The new rows of `train`, and up to `wanted` old ones: its own, and then those that a model has `kept`."""
    is_chosen = is_new.copy()
    is_chosen[rng.permutation(np.flatnonzero(~is_new & (train.labels.lengths > 0)))[:wanted]] = True
    given, lacking = rows_of(train, is_chosen), wanted - int(np.count_nonzero(is_chosen & ~is_new))
    return given if kept is None or lacking == 0 else _joined([given, _some_of(kept, lacking, rng)])


def sample_of(new_rows: Dataset, earlier: Split | None, all_rows: int) -> Split:
    """An even sample of `all_rows` rows: those of `new_rows.train`, and those that `earlier` is a sample of."""
    rng, train = np.random.default_rng(all_rows), new_rows.train
    bags = train.features.bags
    row_entries = new_rows.num_features if bags is None else len(bags.ids) / len(train)
    share = min(1.0, min(SAMPLE_ROWS, SAMPLE_ENTRIES / max(1, row_entries)) / all_rows)
    parts = [_some_of(train, math.ceil(share * len(train)), rng)]
    if earlier is not None:
        parts.append(_some_of(earlier, math.ceil(share * max(1, all_rows - len(train))), rng))
    return _joined(parts)
