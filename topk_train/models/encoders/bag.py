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
from topk_train.models.table import Table, empty_rows

BIAS_ENTRY = 0.5  # Half the length of a sum at the start. Saved models depend on it.
MANY_DRAWS = 2**14


def _dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    if values.numel() < MANY_DRAWS or not values.is_cpu:
        return values * torch.rand_like(values).ge_(rate).div_(1 - rate)
    # torch draws on one thread, which the others would wait for. NumPy makes 16 bits an entry many times faster.
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    draws = torch.from_numpy(words.view(np.int16)[: values.numel()]).view(values.shape)
    return values * draws.to(values.dtype).ge_((rate - 0.5) * 2**16).div_(1 - rate)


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
        encoder.features.weight.uniform_(-bound, bound)
        return encoder, dataset

    def forward(self, inputs: Inputs) -> Tensor:
        if self.training and inputs.values is not None:
            inputs = inputs._replace(values=_dropout(inputs.values, self.feature_dropout))
        hidden = embed_bags(self.features, inputs)
        if self.rectify:
            hidden = torch.cat([hidden[:, : self.dim // 2], hidden[:, self.dim // 2 :].relu()], dim=1)
        if self.training:
            hidden = _dropout(hidden, self.dropout)
        if not self.bias:
            return hidden
        assert inputs.offsets is not None
        # The blind entry is 0 in training, so that no gradient changes the labels' shares.
        has_features = (inputs.offsets.diff() > 0).to(hidden.dtype)[:, None]
        is_blind = torch.zeros_like(has_features) if self.training else 1 - has_features
        return torch.cat([hidden[:, :-2], BIAS_ENTRY * has_features, is_blind], dim=1)


ENCODER = BagEncoder
