"""Tensors of one shape and type, such as images or token ids, passed on as they are to a user's own encoder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.tensor_rows import TensorRows, to_numpy
from topk_train.errors import RowError, UserError


@dataclass(frozen=True)
class TensorFeaturizer(Featurizer):
    """A raw row is a tensor, an array or nested lists of shape `row_shape`, whose values fit `dtype`.

    Example:
        >>> TensorFeaturizer((2,), "int64").transform([[5, 7]]).dense
        array([[5, 7]])
    """

    kind: ClassVar[str] = "tensor"

    row_shape: tuple[int, ...]
    dtype: str
    read_options: dict[str, Any] = field(default_factory=dict)

    @property
    def num_features(self) -> int:
        return self.row_shape[0] if self.row_shape else 1

    @property
    def description(self) -> str:
        return f"{self.dtype} tensors of shape {self.row_shape}"

    @classmethod
    def for_rows(cls, rows: TensorRows) -> Self:
        return cls(rows.row_shape, rows.dtype.name)

    def _checked(self, raw: Any) -> np.ndarray:
        try:
            given = to_numpy(raw)
        except (ValueError, TypeError):
            raise ValueError("got lists of uneven lengths") from None
        if given.shape != self.row_shape or given.dtype.kind not in "biuf":
            raise ValueError(f"got {given.dtype} of shape {given.shape}")
        with np.errstate(over="ignore", invalid="ignore"):
            array = given.astype(self.dtype)
        fits = np.isfinite(array) if array.dtype.kind == "f" else array == given
        if not fits.all():
            raise ValueError(f"got the value {given.ravel()[fits.argmin()]}")
        return array

    def transform(self, inputs: Any) -> Features:
        if isinstance(inputs, TensorRows):
            return Features(dense=inputs)  # type: ignore[arg-type]
        dense = np.empty((len(inputs), *self.row_shape), self.dtype)
        for row, raw in enumerate(inputs):
            try:
                dense[row] = self._checked(raw)
            except ValueError as error:
                raise RowError(row, f"this model takes {self.description}, but {error}") from None
        return Features(dense=dense)

    def save(self, folder: Path) -> dict[str, Any]:
        return {"row_shape": list(self.row_shape), "dtype": self.dtype}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        if np.dtype(options["dtype"]).kind not in "biuf":
            raise UserError(f"{folder}: {options['dtype']!r} is no type of numbers; copy the model again")
        return cls(tuple(options["row_shape"]), options["dtype"])


FEATURIZER = TensorFeaturizer
