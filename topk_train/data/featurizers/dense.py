"""Rows of numbers, such as embeddings, passed on as they are."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.mapped import blocks
from topk_train.data.raw_rows import dense_row
from topk_train.errors import RowError


@dataclass(frozen=True)
class DenseFeaturizer(Featurizer):
    """Checks that each row is a list of `width` finite numbers, and stacks the rows as float32."""

    kind: ClassVar[str] = "dense"

    width: int
    read_options: dict[str, Any] = field(default_factory=dict)

    @property
    def num_features(self) -> int:
        return self.width

    def transform(self, inputs: Any) -> Features:
        return Features(dense=self.matrix(inputs))

    def matrix(self, inputs: Any) -> np.ndarray:
        """The rows as float32, shape (rows, width). A bad row raises `UserError`."""
        if isinstance(inputs, np.ndarray) and inputs.shape[1:] == (self.width,) and inputs.dtype.kind in "biuf":
            with np.errstate(over="ignore"):
                dense = np.ascontiguousarray(inputs, np.float32)
            if all(np.isfinite(block).all() for block in blocks(dense)):
                return dense
        dense = np.empty((len(inputs), self.width), np.float32)
        for number, row in enumerate(inputs):
            try:
                dense[number] = dense_row(row, self.width)
            except ValueError as error:
                raise RowError(number, str(error)) from None
        return dense

    def save(self, folder: Path) -> dict[str, Any]:
        return {"width": int(self.width), "read_options": self.read_options}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        return cls(**options)


FEATURIZER = DenseFeaturizer
