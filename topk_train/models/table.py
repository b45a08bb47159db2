"""A matrix whose gradient touches few rows."""

import numpy as np
import torch
from torch import Tensor, nn

from topk_train.kernels.rows import RowGradient

BLOCK_ROWS = 4096
LINE_ENTRIES = 16


class Table(nn.Module):
    """A (rows, dim) matrix of which a step touches few rows: label vectors, or feature embeddings.

    Autograd never sees the weight. A backward pass appends a `RowGradient` to `pending`, and our optimiser exchanges,
    clips and applies it, since Lightning's clipping, AdamW and NCCL all refuse sparse gradients.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.pending: list[RowGradient] = []
        self.has_optimizer = False  # `RowOptimizer` sets it, so that `LabelHead` can tell when it was forgotten.


def empty_rows(rows: int, dim: int) -> Tensor:
    """Allocate an uninitialised float32 (rows, dim) table, aligned to cache lines.

    The memory is NumPy's, which asks Linux for huge pages where torch does not. They make scattered reads much faster.
    """
    flat = np.empty(rows * dim + LINE_ENTRIES, np.float32)
    start = -flat.ctypes.data // flat.itemsize % LINE_ENTRIES  # Vector loads that cross cache lines cost double.
    return torch.from_numpy(flat[start : start + rows * dim].reshape(rows, dim))


def random_rows(rows: range, dim: int, norm: float, seed: int) -> Tensor:
    """Draw the Gaussian (len(rows), dim) part `rows` of a table, each row of about length `norm`.

    A row depends on the seed and its id alone, so a table is the same however it is split over ranks.
    """
    weight, generator = empty_rows(len(rows), dim), torch.Generator()
    for start in range(rows.start - rows.start % BLOCK_ROWS, rows.stop, BLOCK_ROWS):
        generator.manual_seed((seed * 1_000_003 + start // BLOCK_ROWS + 1) % 2**32)
        block = torch.empty(BLOCK_ROWS, dim).normal_(std=norm / dim**0.5, generator=generator)
        low, high = max(start, rows.start), min(start + BLOCK_ROWS, rows.stop)
        weight[low - rows.start : high - rows.start] = block[low - start : high - start]
    return weight
