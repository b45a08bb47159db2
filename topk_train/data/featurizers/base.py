"""The interface of featurisers, and how a saved one is loaded."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

from topk_train.data.features import Features
from topk_train.plugins import module_for


class Featurizer(ABC):
    """Turns raw inputs into `Features`, alike in training and in serving.

    A subclass lives in `topk_train/data/featurizers/<kind>.py`, which names it `FEATURIZER`.

    Attributes:
        kind: The name under which a saved model records the featuriser.

    Example:
        >>> from topk_train.data.featurizers.dense import DenseFeaturizer
        >>> DenseFeaturizer(width=2).transform([[1, 2], [3, 4]]).dense.shape
        (2, 2)
    """

    kind: ClassVar[str]

    @abstractmethod
    def transform(self, inputs: Any) -> Features:
        """Featurise a batch of rows. A bad input raises `UserError`, which names its row.

        Args:
            inputs: A list with one raw input per row, the `inputs` of a reader's chunk, or what `model_inputs` returns.
        """

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Any]:
        """Write any files into the existing `folder` (no pickle), and return JSON options for `load`."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        """The featuriser that `save` wrote into `folder`, given the options that it returned."""


def save_featurizer(featurizer: Featurizer, folder: Path) -> dict[str, Any]:
    """Write a featuriser's files into `folder`, and return the JSON `spec` for `load_featurizer`."""
    folder.mkdir(parents=True, exist_ok=True)
    return {"kind": featurizer.kind, **featurizer.save(folder)}


def load_featurizer(folder: Path, spec: dict[str, Any]) -> Featurizer:
    """Load what `save_featurizer` wrote. `spec` can name only a featuriser of this package."""
    options = dict(spec)
    module = module_for("topk_train.data.featurizers", options.pop("kind", None), "featuriser")
    return module.FEATURIZER.load(folder, options)
