"""The trained part of a model whose pretrained network is frozen, and lives in the featuriser."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import Inputs


def embedding_device(device: str) -> torch.device:
    """The device that `model.device` names, on which the frozen network runs."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use model.device={device} ({error!s:.200}); try auto or cpu") from error


class FrozenEncoder(Encoder):
    """Centres the frozen vectors, scales them to a typical length of 1, and adds a learnt correction that starts at 0.

    The correction is linear, or has one hidden layer of `hidden` units. Without `adapt` this is a linear probe.
    """

    def __init__(self, *, dim: int, adapt: bool, hidden: int, dropout: float, scale: float, **options: Any) -> None:
        super().__init__(dim=dim, adapt=adapt, hidden=hidden, dropout=dropout, scale=scale, **options)
        if not (hidden >= 0 and 0 <= dropout < 1 and scale > 0):
            raise UserError(
                f"model needs hidden ≥ 0, 0 ≤ dropout < 1 and scale > 0; got {hidden}, {dropout} and {scale}"
            )
        self.dim, self.scale = dim, scale
        self.center, self.spread = nn.Buffer(torch.zeros(dim)), nn.Buffer(torch.ones(()))
        self.dropout = nn.Dropout(dropout)
        self.correction: nn.Module | None = None
        if adapt:
            last = nn.Linear(hidden or dim, dim)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.correction = nn.Sequential(nn.Linear(dim, hidden), nn.GELU(), last) if hidden else last

    def measure(self, dataset: Dataset) -> None:
        """Take the centre and the spread from the training rows."""
        vectors = dataset.train.features.dense
        assert vectors is not None
        center = vectors.mean(0, dtype=np.float64)
        variance = np.einsum("ij,ij->i", vectors, vectors).mean(dtype=np.float64) - center @ center
        self.center.copy_(torch.from_numpy(center))
        self.spread.fill_(variance**0.5 if variance > 1e-6 else 1.0)  # Equal rows have no spread.

    def standardized(self, inputs: Inputs) -> Tensor:
        """The frozen (rows, dim) vectors, centred and scaled."""
        assert inputs.dense is not None
        return (inputs.dense - self.center) / self.spread

    def forward(self, inputs: Inputs) -> Tensor:
        vectors = self.dropout(self.standardized(inputs))
        if self.correction is not None:
            # Dense layers are initialised for entries of about 1, not for rows of length 1.
            entry = self.dim**-0.5
            vectors = vectors + entry * self.correction(vectors / entry)
        return self.scale * vectors
