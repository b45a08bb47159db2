"""A bag of words or of given sparse features."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.bags import embed_bags
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import Inputs
from topk_train.models.table import Table, empty_rows, fill_uniformly

BIAS_ENTRY = 0.5  # Half the length of a sum at the start. Saved models depend on it.
MANY_DRAWS = 2**14


def _dropout_factors(like: Tensor, rate: float) -> Tensor:
    """Draw 0 or 1 / (1 - rate) for each entry of `like`."""
    if not rate:
        return torch.ones_like(like)
    if like.numel() < MANY_DRAWS or not like.is_cpu:
        return torch.rand_like(like).ge_(rate).div_(1 - rate)
    # torch draws on one thread, which the others would wait for. NumPy makes 16 bits an entry many times faster.
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-like.numel() // 4))
    draws = torch.from_numpy(words.view(np.int16)[: like.numel()]).view(like.shape)
    return draws.to(like.dtype).ge_((rate - 0.5) * 2**16).mul_(1 / (1 - rate))


class BagEncoder(Encoder):
    """The sum of a row's feature embeddings, weighted by the features' values.

    `feature_dropout` drops whole features, and `dropout` entries of the sum. With `rectify`, the second half of the
    sum passes a ReLU, which lets features interact.

    With `bias`, the last two entries are not sums. One is a constant, which gives each label a bias. The other is 1
    for a blind row, one with no known feature, whose other entries are all 0. Label vectors hold their share of the
    training rows there, so a blind row gets the commonest labels.
    """

    kind = "bag"

    def __init__(
        self,
        num_features: int,
        dim: int = 256,
        dropout: float = 0.0,
        feature_dropout: float = 0.0,
        rectify: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__(
            num_features=num_features, dim=dim, dropout=dropout, feature_dropout=feature_dropout, rectify=rectify
        )
        if bias:  # Without the key, an encoder's spec is that of format version 1.
            self.options["bias"] = True
        if bias and dim < 3:
            raise UserError(f"model.bias takes two entries, so model.dim must be at least 3; got {dim}")
        self.bias = self.marks_blind_rows = bias
        if not (dim >= 1 and 0 <= dropout < 1 and 0 <= feature_dropout < 1):
            raise UserError(f"model.dim must be at least 1 and the dropouts in [0, 1); got {self.options}")
        self.dim, self.dropout, self.feature_dropout, self.rectify = dim, dropout, feature_dropout, rectify
        self.features = Table(empty_rows(num_features, dim))

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        if dataset.train.features.bags is None:
            raise UserError(f"model=bag reads text or sparse features, and this data is {dataset.kind}; try model=auto")
        encoder = cls(dataset.num_features, **options)
        bound = (3 / encoder.dim) ** 0.5  # Rows of norm 1.
        fill_uniformly(encoder.features.weight.detach(), bound)
        return encoder, dataset

    def forward(self, inputs: Inputs) -> Tensor:
        if self.training and self.feature_dropout and inputs.values is not None:
            inputs = inputs._replace(values=inputs.values * _dropout_factors(inputs.values, self.feature_dropout))
        sums = embed_bags(self.features, inputs)
        # Dropout, the ReLU and the two entries that are not sums make one factor, and so one step for autograd.
        factors = _dropout_factors(sums, self.dropout if self.training else 0.0)
        if self.rectify:
            factors[:, self.dim // 2 :].mul_(sums.detach()[:, self.dim // 2 :] > 0)
        if not self.bias:
            return sums * factors
        factors[:, -2:] = 0
        hidden = sums * factors
        assert inputs.offsets is not None
        has_features = inputs.offsets.diff() > 0
        constants = hidden.detach()  # Autograd need not see these writes, as the factors of 0 stop their gradient.
        constants[:, -2] = BIAS_ENTRY * has_features
        # The blind entry is 0 in training, so that no gradient changes the labels' shares.
        constants[:, -1] = 0 if self.training else ~has_features
        return hidden


ENCODER = BagEncoder
