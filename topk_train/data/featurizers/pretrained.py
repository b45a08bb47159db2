"""Featurisers that belong to a pretrained network, and replace the features that a data source has made."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.errors import UserError


class PretrainedFeaturizer(Featurizer):
    @abstractmethod
    def featurize(self, dataset: Dataset) -> Dataset:
        """`dataset`, as its source made it, with this featuriser and its features. May fill a cache on the disk."""

    def _with_features(self, dataset: Dataset, features: Callable[[Split], Features]) -> Dataset:
        def changed(split: Split) -> Split:
            return replace(split, features=features(split))

        train, val = changed(dataset.train), changed(dataset.val)
        test = None if dataset.test is None else changed(dataset.test)
        return replace(dataset, train=train, val=val, test=test, featurizer=self)

    def _with_text_features(
        self, dataset: Dataset, features: Callable[[Sequence[str], Features | None], Features]
    ) -> Dataset:
        """`features(texts, their present features)` is applied to every split, and to the label texts."""
        require_texts(dataset)
        dataset = self._with_features(dataset, lambda split: features(split.texts or [], split.features))
        if dataset.label_texts is None:
            return dataset
        return replace(dataset, label_features=features(dataset.label_texts, dataset.label_features))


def require_texts(dataset: Dataset) -> None:
    if dataset.train.texts is None:
        raise UserError(
            f"a Hugging Face model reads raw text, but the data holds {dataset.kind} features; try model=auto"
        )
