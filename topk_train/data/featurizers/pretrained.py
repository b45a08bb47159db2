"""Featurisers that belong to a pretrained network, and replace the features that a data source has made."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.errors import UserError


class PretrainedFeaturizer(Featurizer):
    """A featuriser that is not fitted to the data, because it comes with a pretrained network."""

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
    """Refuse a dataset that a Hugging Face model could not read, or could read only in part."""
    if dataset.featurizer.kind == "columns":
        raise UserError(
            "a Hugging Face model reads only text, but the data has category or number columns; try model=auto, or "
            "name only text_columns and set other_columns=ignore"
        )
    if dataset.train.texts is None:
        raise UserError(
            f"a Hugging Face model reads raw text, but the data holds {dataset.kind} features; try model=auto"
        )
