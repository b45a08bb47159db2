"""A matrix whose gradient touches few rows."""

import numpy as np
import torch
from torch import Tensor, nn

from topk_train.data.machine import in_threads
from topk_train.kernels.rows import RowGradient

BLOCK_ROWS = 4096
CACHE_LINE_BYTES = 64
LARGE_TABLE_ENTRIES = 2**22


class Table(nn.Module):
    """A (rows, dim) matrix of which a step touches few rows: label vectors, or feature embeddings.

    Autograd never sees the weight. A backward pass appends a `RowGradient` to `pending`, and our optimiser exchanges,
    clips and applies it, since Lightning's clipping, AdamW and NCCL all refuse sparse gradients.

    The weight may be bfloat16. Sums of its rows, its gradient and its optimiser state are then still float32.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.pending: list[RowGradient] = []
        self.has_optimizer = False  # `RowOptimizer` sets it, so that `LabelHead` can tell when it was forgotten.


def empty_rows(rows: int, dim: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate an uninitialised (rows, dim) table, aligned to cache lines.

    The memory is NumPy's, which asks Linux for huge pages where torch does not. They make scattered reads much faster.
    """
    flat = np.empty(rows * dim + CACHE_LINE_BYTES // dtype.itemsize, f"i{dtype.itemsize}")
    start = -flat.ctypes.data % CACHE_LINE_BYTES // flat.itemsize  # Vector loads that cross cache lines cost double.
    return torch.from_numpy(flat[start : start + rows * dim].reshape(rows, dim)).view(dtype)


def move_with_tables(model: nn.Module, device: torch.device, dtype: torch.dtype, table_dtype: torch.dtype) -> None:
    """Do `model.to(device, dtype)`, but give its tables `table_dtype`, and never hold them in a wider type."""
    weights = {table: table.weight.data for table in model.modules() if isinstance(table, Table)}
    for table in weights:
        table.weight.data = table.weight.data[:0]
    model.to(device, dtype)
    for table, weight in weights.items():
        if device.type == "cpu" and weight.dtype != table_dtype:
            weight = empty_rows(len(weight), weight.shape[1], table_dtype).copy_(weight)
        table.weight.data = weight.to(device, table_dtype)


def fill_uniformly(weight: Tensor, bound: float) -> None:
    """Fill a float32 table on the CPU from -`bound` to `bound`. It depends on torch's seed, and not on the cores."""
    if weight.numel() < LARGE_TABLE_ENTRIES:
        weight.uniform_(-bound, bound)
        return
    seed = int(torch.randint(2**62, ()))

    def fill(start: int) -> None:  # torch would draw on one thread.
        block = weight.numpy()[start : start + BLOCK_ROWS]
        np.random.Generator(np.random.SFC64([seed, start])).random(dtype=np.float32, out=block)
        block -= 0.5
        block *= 2 * bound

    for _ in in_threads(fill, range(0, len(weight), BLOCK_ROWS)):
        pass


def random_rows(rows: range, dim: int, norm: float, seed: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Draw the Gaussian (len(rows), dim) part `rows` of a table, each row of about length `norm`.

    A row depends on the seed and its id alone, so a table is the same however it is split over ranks.
    """
    weight, generator = empty_rows(len(rows), dim, dtype), torch.Generator()
    for start in range(rows.start - rows.start % BLOCK_ROWS, rows.stop, BLOCK_ROWS):
        generator.manual_seed((seed * 1_000_003 + start // BLOCK_ROWS + 1) % 2**32)
        block = torch.empty(BLOCK_ROWS, dim).normal_(std=norm / dim**0.5, generator=generator)
        low, high = max(start, rows.start), min(start + BLOCK_ROWS, rows.stop)
        weight[low - rows.start : high - rows.start] = block[low - start : high - start]
    return weight
