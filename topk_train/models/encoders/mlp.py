"""A linear model or a small network on dense features."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import Inputs

STATISTICS_ROWS = 20_000


class MlpEncoder(Encoder):
    """Standardises its input to a norm of about 1, then applies `depth` ReLU layers of `width`; 0 is a linear model.

    With `bias`, the output ends in a constant, so that each label vector's last entry is its bias.
    """

    kind = "mlp"
    mean: Tensor
    spread: Tensor

    def __init__(self, inputs: int, depth: int = 2, width: int = 128, dropout: float = 0.0, bias: bool = True) -> None:
        super().__init__(inputs=inputs, depth=depth, width=width, dropout=dropout, bias=bias)
        if not (depth >= 0 and width >= 1 and 0 <= dropout < 1):
            raise UserError(f"model.depth must be at least 0, width at least 1, dropout in [0, 1); got {self.options}")
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))
        self.layers = nn.Sequential()
        for layer in range(depth):
            self.layers.extend([nn.Linear(width if layer else inputs, width), nn.ReLU()])
        self.layers.append(nn.Dropout(dropout))
        self.bias = bias
        self.dim = (width if depth else inputs) + bias

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        dense = dataset.train.features.dense
        if dense is None or dense.ndim != 2:
            raise UserError(f"this model reads dense features, and this data is {dataset.kind}; try model=auto")
        encoder = cls(dense.shape[1], **options)
        sample = np.asarray(dense[:: 1 + len(dense) // STATISTICS_ROWS], np.float64)
        spread = sample.std(axis=0)
        encoder.mean.copy_(torch.from_numpy(sample.mean(axis=0)))
        encoder.spread.copy_(torch.from_numpy(np.where(spread > 0, spread, 1) * dense.shape[1] ** 0.5))
        return encoder, dataset

    def forward(self, inputs: Inputs) -> Tensor:
        assert inputs.dense is not None
        hidden = self.layers((inputs.dense - self.mean) / self.spread)
        return nn.functional.pad(hidden, (0, 1), value=0.25) if self.bias else hidden


ENCODER = MlpEncoder
