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


def staged(array: np.ndarray, dtype: type | None, device: torch.device | str) -> Tensor:
    """An array as a tensor on the host. For a GPU it is pinned, so that the host need not wait for its upload."""
    # Memory-mapped arrays are read-only, which torch does not support.
    tensor = torch.from_numpy(np.array(array, dtype, order="C", copy=None if array.flags.writeable else True))
    if torch.device(device).type != "cuda":
        return tensor
    with torch.cuda.device(device):  # A new thread would otherwise open the first GPU.
        return tensor.pin_memory()


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a staged tensor to `device` without waiting. Apple's GPUs must wait, as they read the host's memory late."""
    return tensor.to(device, non_blocking=torch.device(device).type != "mps")


def staged_inputs(features: Features, device: torch.device | str) -> Inputs:
    """Some rows' features as tensors on the host, ready for `uploaded`. The parts that the features lack stay None."""
    dense = None if features.dense is None else staged(features.dense, None, device)
    bags = features.bags
    if bags is None:
        return Inputs(dense=dense)
    values = np.ones(len(bags.ids), np.float32) if bags.values is None else bags.values
    offsets, ids = (staged(array, np.int64, device) for array in (bags.offsets, bags.ids))
    return Inputs(offsets, ids, staged(values, np.float32, device), dense)


def uploaded(inputs: Inputs, device: torch.device | str) -> Inputs:
    """Staged inputs on `device`."""
    return Inputs(*(None if part is None else upload(part, device) for part in inputs))


def to_inputs(features: Features, device: torch.device | str = "cpu") -> Inputs:
    """Copy some rows' features to `device` as tensors. The parts that the features lack stay None."""
    return uploaded(staged_inputs(features, device), device)
