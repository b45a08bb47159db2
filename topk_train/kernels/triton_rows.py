"""The Triton kernels behind `rows.sum_rows` and `rows.descend`. Neither uses atomics, so both repeat bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from topk_train.kernels import precision

BLOCK_NUMBERS = 4096  # A program gathers so many numbers at once.
MAX_PROGRAMS = 2**14  # Of the row update. They fill any GPU several times over.
ROW_FACTOR = tl.constexpr(precision.ROW_FACTOR)
COLUMN_FACTOR = tl.constexpr(precision.COLUMN_FACTOR)
MIX_FACTOR = tl.constexpr(precision.MIX_FACTOR)


@triton.jit
def _sum_rows(
    table: tl.tensor,
    ids: tl.tensor,
    coefs: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    bag, along = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    end = tl.load(offsets + bag + 1)
    total = tl.zeros((BLOCK_ENTRIES, BLOCK_DIM), tl.float32)
    for first in range(tl.load(offsets + bag), end, BLOCK_ENTRIES):
        at = first + tl.arange(0, BLOCK_ENTRIES)
        row = tl.load(ids + at, at < end, -1).to(tl.int64)
        vectors = tl.load(
            table + row[:, None] * DIM + along[None, :], (row >= 0)[:, None] & (along < DIM)[None, :], 0.0
        )
        total += tl.load(coefs + at, row >= 0, 0.0)[:, None] * vectors.to(tl.float32)
    tl.store(out + bag * DIM + along, tl.sum(total, 0), along < DIM)


def sum_rows(table: Tensor, ids: Tensor, coefs: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Write the sums that `rows.sum_rows` describes to `out`."""
    dim = table.shape[1]
    block_dim = min(128, max(16, triton.next_power_of_2(dim)))
    grid = (len(out), triton.cdiv(dim, block_dim))
    _sum_rows[grid](table, ids, coefs, offsets, out, dim, BLOCK_NUMBERS // block_dim, block_dim)


@triton.jit
def _mix(keys: tl.tensor) -> tl.tensor:
    return (keys ^ (keys >> 15)) * MIX_FACTOR


@triton.jit
def _round_stochastically(values: tl.tensor, row: tl.tensor, columns: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """This is `precision.round_stochastically` for one row."""
    row_keys = _mix(_mix((tl.zeros_like(columns) + row).to(tl.uint32) * ROW_FACTOR + seed.to(tl.uint32)))
    noise = _mix(row_keys + columns.to(tl.uint32) * COLUMN_FACTOR) >> 16
    bits = values.to(tl.uint32, bitcast=True) + tl.where(values == values, noise, 0)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["entries", "seed"])
def _descend(
    weight: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    padding: tl.tensor,
    sources: tl.tensor,
    coefs: tl.tensor,
    basis: tl.tensor,
    entries: int,
    rate: float,
    shrink: float,
    epsilon: float,
    seed: int,
    DIM: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Update each row of the sorted `rows`, in the program that comes upon its first entry. Padding sorts first."""
    along = tl.arange(0, BLOCK_DIM)
    for start in range(tl.load(padding) + tl.program_id(0), entries, tl.num_programs(0)):
        row = tl.load(rows + start)
        if row != tl.load(rows + start - 1, start > 0, -1):
            vector = weight + row.to(tl.int64) * DIM + along
            old = tl.load(vector, along < DIM, 0.0).to(tl.float32)
            total = tl.zeros((BLOCK_ENTRIES, BLOCK_DIM), tl.float32)
            first, has_more = start, row >= 0
            while has_more:
                at = first + tl.arange(0, BLOCK_ENTRIES)
                is_own = tl.load(rows + at, at < entries, -1) == row
                entry = tl.load(order + at, at < entries, 0)
                examples = basis + tl.load(sources + entry, is_own, 0)[:, None] * DIM + along[None, :]
                vectors = tl.load(examples, is_own[:, None] & (along < DIM)[None, :], 0.0)
                total += tl.load(coefs + entry, is_own, 0.0)[:, None] * vectors
                first += BLOCK_ENTRIES
                has_more = tl.load(rows + first, first < entries, -1) == row
            step = tl.sum(total, 0)
            if squares is not None:
                square = tl.load(squares + row) + tl.sum(step * step) / DIM
                tl.debug_barrier()  # Every thread has read the old value before one of them replaces it.
                tl.store(squares + row, square)
                step = step / (tl.sqrt_rn(square) + epsilon)
            new = shrink * old - rate * step
            if weight.dtype.element_ty == tl.bfloat16:
                tl.store(vector, _round_stochastically(new, row, along, seed), along < DIM)
            else:
                tl.store(vector, new, along < DIM)


def descend(
    weight: Tensor,
    squares: Tensor,
    ids: Tensor,
    sources: Tensor,
    coefs: Tensor,
    basis: Tensor,
    rate: float,
    decay: float,
    epsilon: float,
    seed: int,
) -> None:
    """Sum each touched row's gradient and apply it: row-wise Adagrad, or SGD when `squares` is empty."""
    rows, order = ids.int().sort(stable=True)
    dim = weight.shape[1]
    block_dim = max(16, triton.next_power_of_2(dim))
    state = (weight, squares if len(squares) else None)
    entries = (rows, order, (rows < 0).sum(), sources, coefs, basis, len(ids))
    settings = (rate, 1 - rate * decay, epsilon, seed)
    blocks = (max(1, min(16, BLOCK_NUMBERS // block_dim)), block_dim)
    _descend[(min(len(ids), MAX_PROGRAMS),)](*state, *entries, *settings, dim, *blocks)
