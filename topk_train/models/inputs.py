"""The tensors that an encoder receives."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from topk_train.data.features import Features


class Inputs(NamedTuple):
    """A batch as an encoder receives it: weighted bags of feature ids, a dense tensor, or both.

    Attributes:
        offsets: (rows + 1,) int64. Row r holds the entries from `offsets[r]` up to `offsets[r + 1]`.
        ids: (entries,) int64 feature ids.
        values: (entries,) float32 weights of those features.
        dense: (rows, width) float32, or (rows, side, side, 3) uint8 for images.
    """

    offsets: Tensor | None = None  # int64
    ids: Tensor | None = None  # int64
    values: Tensor | None = None  # float32
    dense: Tensor | None = None


def to_inputs(features: Features, device: torch.device | str = "cpu") -> Inputs:
    """Copy some rows' features to `device` as tensors. The parts that the features lack stay None."""

    def tensor(array: np.ndarray, dtype: type | None = None) -> Tensor:
        # Memory-mapped arrays are read-only, which torch does not support.
        return torch.from_numpy(np.array(array, dtype, order="C", copy=None if array.flags.writeable else True)).to(
            device
        )

    dense = None if features.dense is None else tensor(features.dense)
    bags = features.bags
    if bags is None:
        return Inputs(dense=dense)
    values = np.ones(len(bags.ids), np.float32) if bags.values is None else bags.values
    return Inputs(tensor(bags.offsets, np.int64), tensor(bags.ids, np.int64), tensor(values, np.float32), dense)
