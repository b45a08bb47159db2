"""Gives a dataset the features that a pretrained encoder reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from topk_train.data.dataset import Dataset, Features, Split
from topk_train.data.featurizer import Featurizer
from topk_train.errors import UserError


def with_split_features(dataset: Dataset, featurizer: Featurizer, features: Callable[[Split], Features]) -> Dataset:
    def changed(split: Split) -> Split:
        return replace(split, features=features(split))

    train, val = changed(dataset.train), changed(dataset.val)
    test = None if dataset.test is None else changed(dataset.test)
    return replace(dataset, train=train, val=val, test=test, featurizer=featurizer)


def require_texts(dataset: Dataset, kind: str) -> None:
    if dataset.train.texts is None:
        raise UserError(f"model={kind} reads raw text, but the data holds {dataset.kind} features; try model=auto")


def with_text_features(
    dataset: Dataset, featurizer: Featurizer, features: Callable[[Sequence[str], Features | None], Features]
) -> Dataset:
    """`features(texts, their present features)` is applied to every split, and to the label texts."""
    dataset = with_split_features(dataset, featurizer, lambda split: features(split.texts or [], split.features))
    if dataset.label_texts is None:
        return dataset
    return replace(dataset, label_features=features(dataset.label_texts, dataset.label_features))
