"""The interface of featurisers, and how a saved one is loaded."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

from topk_train.data.features import Features
from topk_train.plugins import module_for


class Featurizer(ABC):
    """Turns raw inputs into `Features`, alike in training and in serving.

    A subclass lives in `topk_train/data/featurizers/<kind>.py`, which names it `FEATURIZER`.
    """

    kind: ClassVar[str]

    @abstractmethod
    def transform(self, inputs: Any) -> Features:
        """Featurise a batch: a list with one raw input per row, or the `inputs` of a reader's chunk.

        A bad input raises `UserError`, which names its row.
        """

    @abstractmethod
    def save(self, folder: Path) -> dict[str, Any]:
        """Write any files into the existing `folder` (no pickle), and return JSON options for `load`."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self: ...


def save_featurizer(featurizer: Featurizer, folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    return {"kind": featurizer.kind, **featurizer.save(folder)}


def load_featurizer(folder: Path, spec: dict[str, Any]) -> Featurizer:
    options = dict(spec)
    module = module_for("topk_train.data.featurizers", options.pop("kind", None), "featuriser")
    return module.FEATURIZER.load(folder, options)
