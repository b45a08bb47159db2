"""A bag of a user's items that shares weights with the head. It is saved as a plain bag."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import dropout

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.bags import embed_bags
from topk_train.models.encoder import Encoder
from topk_train.models.encoders.bag import BIAS_ENTRY, BagEncoder
from topk_train.models.inputs import Inputs
from topk_train.models.table import Table, empty_rows

START_NORM = 0.5


class HistoryEncoder(Encoder):
    """The weighted sum of a history's items, each embedded as its own vector plus `label_share` times its label vector.

    The shared part learns which items go together, from a pair in either order. The item's own part learns what
    follows it. The last two entries are those of a `BagEncoder` with a bias.
    """

    kind = "history"
    marks_blind_rows = True

    def __init__(self, num_features: int, dim: int = 256, dropout: float = 0.5, label_share: float = 4.0) -> None:
        super().__init__(num_features=num_features, dim=dim, dropout=dropout, label_share=label_share)
        if not (dim >= 3 and 0 <= dropout < 1 and label_share >= 0):
            raise UserError(
                f"model.dim must be at least 3, model.dropout in [0, 1) and model.label_share at least 0; "
                f"got {self.options}"
            )
        self.dim, self.dropout, self.label_share = dim, dropout, label_share
        self.features = Table(empty_rows(num_features, dim))
        self._label_tables: list[Table] = []  # In a list, the head's table stays out of this module's state.

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        if dataset.kind != "history":
            raise UserError(f"model=history reads data=interactions, and this data is {dataset.kind}; try model=auto")
        encoder = cls(dataset.num_features, **options)
        bound = START_NORM * (3 / encoder.dim) ** 0.5
        encoder.features.weight.uniform_(-bound, bound)
        return encoder, dataset

    def share_with(self, label_table: Table) -> None:
        """From now on, read and train the head's vectors too."""
        if self.label_share and len(label_table.weight) != len(self.features.weight):
            raise UserError("model=history reads every label's vector; set strategy=ddp, or else model.label_share=0")
        self._label_tables = [label_table] if self.label_share else []

    def forward(self, inputs: Inputs) -> Tensor:
        hidden = embed_bags(self.features, inputs)
        for table in self._label_tables:
            hidden = hidden + self.label_share * embed_bags(table, inputs)
        assert inputs.offsets is not None
        has_items = (inputs.offsets.diff() > 0).to(hidden.dtype)[:, None]
        sums = dropout(hidden[:, :-2], self.dropout, self.training)
        return torch.cat([sums, BIAS_ENTRY * has_items, 1 - has_items], dim=1)

    @torch.no_grad()
    def as_bag(self) -> BagEncoder:
        """A bag that gives the same vectors by itself."""
        weight = self.features.weight
        bag = BagEncoder(len(weight), self.dim, self.dropout, bias=True).to(weight)
        bag.features.weight.copy_(weight + sum(self.label_share * table.weight for table in self._label_tables))
        return bag.eval()


ENCODER = HistoryEncoder
