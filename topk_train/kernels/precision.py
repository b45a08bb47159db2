"""Tables that are stored in bfloat16: reading them in float32, and rounding to them without bias; and TF32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

BLOCK_ENTRIES = 2**22
# The rounding noise is a hash of the seed, the row and the column, which every form of the row update computes alike.
# These are odd 31-bit numbers with well-mixed bits.
ROW_FACTOR, COLUMN_FACTOR, MIX_FACTOR = 0x7FEB352D, 0x2C1B3C6D, 0x297A2D39


def compute_dtype(table: Tensor) -> torch.dtype:
    """Return the dtype of the arithmetic on a table, and of its gradient and optimiser state: at least float32."""
    return torch.promote_types(table.dtype, torch.float32)


def float_blocks(table: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield a table's rows in its `compute_dtype`, each block with its slice, and never a copy of the whole table.

    A table that has that dtype already comes as one block, which is the table itself.

    >>> [(rows, block.dtype) for rows, block in float_blocks(torch.ones(3, 2, dtype=torch.bfloat16))]
    [(slice(0, 3, None), torch.float32)]
    """
    dtype = compute_dtype(table)
    step = max(1, len(table) if table.dtype == dtype else BLOCK_ENTRIES // table.shape[1])
    for start in range(0, max(1, len(table)), step):
        rows = slice(start, min(start + step, len(table)))
        yield rows, table[rows].to(dtype)


def _mix(keys: Tensor) -> Tensor:
    """Scramble int32 keys. Products wrap around, and the mask makes the shift an unsigned one."""
    return (keys ^ ((keys >> 15) & 0x1FFFF)) * MIX_FACTOR


def round_stochastically(values: Tensor, rows: Tensor, seed: int) -> Tensor:
    """Round float32 `values` up or down to bfloat16, at odds that make the mean result exact.

    Rounding to the nearest would lose every update that is under 0.2% of its weight.

    Args:
        values: Shape (rows, dim).
        rows: Their places in the table, shape (rows,).
        seed: From 0 to 2³¹ - 1. The result depends on the arguments alone, on every device.

    >>> rounded = round_stochastically(torch.full((1000, 100), 1.001), torch.arange(1000), seed=0)
    >>> rounded.unique().tolist(), round(float(rounded.float().mean()), 4)
    ([1.0, 1.0078125], 1.001)
    """
    row_keys = _mix(_mix(rows.int() * ROW_FACTOR + seed))
    columns = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
    noise = (_mix(row_keys[:, None] + columns * COLUMN_FACTOR) >> 16) & 0xFFFF
    bits = values.view(torch.int32) + noise.masked_fill_(values.isnan(), 0)  # A carry could turn a NaN into 0.
    return (bits >> 16).short().view(torch.bfloat16)


def allows_tf32() -> bool:
    """Return whether a GPU may round the operands of a float32 product to TF32's 10 bits, for its tensor cores."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def using_tf32(is_allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 inside the block, in torch's products and in ours. A CPU is not affected."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    # This sets torch's older and newer flags alike. Lightning reads the older, which raises if the two differ.
    settings.allow_tf32 = is_allowed
    try:
        yield
    finally:
        settings.allow_tf32 = before == "tf32"
        settings.fp32_precision = before
