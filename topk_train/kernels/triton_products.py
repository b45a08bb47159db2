"""The Triton kernels behind `products.product_candidates`: a matrix product whose scores never leave the chip.

Each row has a limit, and `_collect` appends the scores above it to the row's buffer. The labels come in rounds, each
GROWTH times as dense as the one before: say every 289th, then the rest of every 17th, then all the rest. After each
round `_select` prunes the buffers and raises the limits. So a round appends about GROWTH times as many scores as a row
keeps, however the labels are ordered, and each score is computed once.

A score and its label are packed into an int64 "key", which is larger for a better score and, among equal scores, for a
lower id. Keys are distinct, so the result does not depend on the order in which blocks append them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from topk_train.kernels.precision import allows_tf32
from topk_train.kernels.runtime import is_interpreting_triton

GROWTH = 17  # It is a prime, so that a pattern in the label ids is unlikely to match it.
BLOCK_ROWS, BLOCK_LABELS, BLOCK_BYTES = 128, 128, 128  # With three stages, this takes 96 KiB of shared memory.
# With so few registers, two programs share a multiprocessor, and one multiplies while the other selects.
COLLECT_OPTIONS = {"num_warps": 8, "num_stages": 3, "maxnreg": 128}
FIRST_ROUND_LABELS = 256
LAST_ID = tl.constexpr(2**31 - 1)
LOWEST_KEY = tl.constexpr(-0x7F800000 * 2**32 + 2**31 - 1)  # That of -inf for label 0, and under every candidate's.
INFINITY = tl.constexpr(math.inf)


@triton.jit
def _key(score: tl.tensor, label: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True)
    ordered = tl.where(score != score, 0x7FC00000, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))  # NaN is the best.
    return (ordered.to(tl.int64) << 32) | (label ^ LAST_ID).to(tl.int64)


@triton.jit
def _score_of(key: tl.tensor) -> tl.tensor:
    ordered = (key >> 32).to(tl.int32)
    return tl.where(ordered < 0, -ordered | -0x80000000, ordered).to(tl.float32, bitcast=True)


@triton.jit
def _label_of(key: tl.tensor) -> tl.tensor:
    return (key & LAST_ID).to(tl.int32) ^ LAST_ID


@triton.jit
def _just_under(value: tl.tensor) -> tl.tensor:
    return value - tl.abs(value) * 2.4e-7 - 1e-30


@triton.jit
def _label_at(column: tl.tensor, stride: int, skips: int, GROWTH: tl.constexpr) -> tl.tensor:
    """Return a round's labels: the multiples of `stride`, and with `skips` of 1 not those of GROWTH · `stride`."""
    return (column + skips * (1 + column // (GROWTH - 1))) * stride


@triton.jit(do_not_specialize=["rows", "columns", "stride", "skips", "capacity"])
def _collect(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    limits: tl.tensor,
    rows: int,
    columns: int,
    stride: int,
    skips: int,
    capacity: int,
    DIM: tl.constexpr,
    GROWTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Score a block of rows against a block of the round's labels, and append the scores above each row's limit."""
    # Programs that start together share their labels, so that the table is read from memory once.
    row_blocks = tl.cdiv(rows, BLOCK_ROWS)
    row = tl.program_id(0) % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first, place = tl.program_id(0) // row_blocks * BLOCK_LABELS, tl.arange(0, BLOCK_LABELS)
    label = _label_at(tl.minimum(first + place, columns - 1), stride, skips, GROWTH)
    along = tl.arange(0, BLOCK_DIM)
    left = hidden + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * DIM + along[None, :]
    right = weight + label.to(tl.int64)[None, :] * DIM + along[:, None]
    scores = tl.zeros((BLOCK_ROWS, BLOCK_LABELS), tl.float32)
    for start in range(0, DIM, BLOCK_DIM):
        if DIM % BLOCK_DIM == 0:
            some_hidden, some_weight = tl.load(left + start), tl.load(right + start)
        else:
            some_hidden = tl.load(left + start, along[None, :] < DIM - start, 0.0)
            some_weight = tl.load(right + start, along[:, None] < DIM - start, 0.0)
        scores = tl.dot(some_hidden, some_weight.to(some_hidden.dtype), scores, input_precision=PRECISION)
    if bias is not None:
        scores += tl.load(bias + label).to(tl.float32)[None, :]

    # One comparison of floats decides. It lets a few ties too many through, which `_select` drops by their keys.
    limit = tl.load(limits + row, row < rows, LOWEST_KEY)
    wins_ties = _label_at(first, stride, skips, GROWTH) < _label_of(limit)
    bar = tl.where(wins_ties, _just_under(_score_of(limit)), _score_of(limit))
    scores = tl.where((scores <= bar[:, None]) | (first + place >= columns)[None, :], -INFINITY, scores)
    found = tl.where(row < rows, tl.sum((scores != -INFINITY).to(tl.int32), 1), 0)
    slot = tl.atomic_add(counts + row, found, found > 0, sem="relaxed")
    # Few rows have a hit, and hardly any has several. So the hits are taken out one for each row at a time.
    taken = tl.full((BLOCK_ROWS,), -1, tl.int32)
    for turn in range(tl.max(found)):
        is_left = (scores != -INFINITY) & (place[None, :] > taken[:, None])
        taken = tl.min(tl.where(is_left, place[None, :], BLOCK_LABELS), 1)
        score = tl.sum(tl.where(place[None, :] == taken[:, None], scores, 0.0), 1)
        key = _key(score, _label_at(first + taken, stride, skips, GROWTH))
        tl.store(keys + row.to(tl.int64) * capacity + slot + turn, key, (turn < found) & (slot + turn < capacity))


@triton.jit
def _load_keys(keys: tl.tensor, start: int, count: int, BLOCK: tl.constexpr) -> tl.tensor:
    at = start + tl.arange(0, BLOCK)
    return tl.load(keys + at, at < count, LOWEST_KEY)


@triton.jit
def _count_above(keys: tl.tensor, count: int, limit: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    above = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        above += (_load_keys(keys, start, count, BLOCK) > limit).to(tl.int32)
    return tl.sum(above)


@triton.jit
def _floor(keys: tl.tensor, count: int, peak: tl.tensor, radius: float, reach: float, BLOCK: tl.constexpr) -> tl.tensor:
    """Compute max(τ, peak - reach) by Michelot's iteration in float64, lowered so that rounding loses no candidate."""
    raised = tl.zeros((), tl.float64) - reach
    level = raised - 1
    while raised > level:
        level = raised
        total, above = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, count, BLOCK):
            centred = _score_of(_load_keys(keys, start, count, BLOCK)).to(tl.float64) - peak.to(tl.float64)
            total += tl.where(centred > level, centred, 0.0)
            above += (centred > level).to(tl.int32)
        raised = (tl.sum(total) - radius) / tl.maximum(tl.sum(above), 1)
    # `reach` and `radius` arrive as float32, so `level` needs a margin of its own.
    return _just_under(peak.to(tl.float64) + _just_under(level)).to(tl.float32)


@triton.jit
def _append(keys: tl.tensor, count: int, new: tl.tensor, limit: tl.tensor) -> tl.tensor:
    is_kept = (new > limit).to(tl.int32)
    tl.store(keys + count + tl.cumsum(is_kept, 0) - 1, new, new > limit)
    return count + tl.sum(is_kept)


@triton.jit
def _prune(
    keys: tl.tensor,
    count: int,
    limit: tl.tensor,
    cut: float,
    size: int,
    radius: float,
    reach: float,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Keep the best `size` keys at most, and those over the floor. Return the new count, limit and cut."""
    top = limit
    for start in range(0, count, BLOCK):
        top = tl.maximum(top, tl.max(_load_keys(keys, start, count, BLOCK)))
    if (radius > 0) & (tl.abs(_score_of(top)) < INFINITY):
        floor = _floor(keys, count, _score_of(top), radius, reach, BLOCK)
        limit = tl.maximum(limit, _key(floor, tl.zeros((), tl.int32)))
    above = _count_above(keys, count, limit, BLOCK)
    is_cut, low, high = above > size, limit, top
    while is_cut & (above != size) & (low < high - 1):  # Bisection finds a limit with just `size` keys over it.
        limit = (low >> 1) + (high >> 1) + (low & high & 1)
        above = _count_above(keys, count, limit, BLOCK)
        low, high = tl.where(above > size, limit, low), tl.where(above > size, high, limit)
    kept, least = tl.zeros((), tl.int32), top
    for start in range(0, count, BLOCK):
        some = _load_keys(keys, start, count, BLOCK)
        least = tl.minimum(least, tl.min(tl.where(some > limit, some, top)))
        tl.debug_barrier()  # Every thread has read its keys before any is overwritten.
        kept = _append(keys, kept, some, limit)
    return kept, tl.where(is_cut, least - 1, limit), tl.where(is_cut, _score_of(least), cut)


@triton.jit(do_not_specialize=["columns", "stride", "skips", "capacity", "size"])
def _select(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    limits: tl.tensor,
    counts_before: tl.tensor,
    cuts: tl.tensor,
    out_scores: tl.tensor,
    out_ids: tl.tensor,
    columns: int,
    stride: int,
    skips: int,
    capacity: int,
    size: int,
    radius: float,
    reach: float,
    DIM: tl.constexpr,
    GROWTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_LABELS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Prune one row's buffer after a round, and write its candidates out, padded with -inf and LAST_ID.

    If the buffer has overflowed, this scores the round's labels again for the one row, and prunes whenever the buffer
    is full. That is slow, but it is rare, it is exact, and the host need not know of it.
    """
    row = tl.program_id(0).to(tl.int64)
    keys += row * capacity
    count, limit, cut = tl.load(counts + row), tl.load(limits + row), tl.load(cuts + row)
    first = tl.where(count > capacity, 0, columns)
    count = tl.where(count > capacity, tl.load(counts_before + row), count)
    is_done = count < 0
    while not is_done:
        while (first < columns) & (count + BLOCK_LABELS <= capacity):
            column = first + tl.arange(0, BLOCK_LABELS)
            label = _label_at(tl.minimum(column, columns - 1), stride, skips, GROWTH)
            products = tl.zeros((BLOCK_LABELS, BLOCK_DIM), tl.float32)
            for start in range(0, DIM, BLOCK_DIM):
                along = start + tl.arange(0, BLOCK_DIM)[None, :]
                vectors = tl.load(weight + label.to(tl.int64)[:, None] * DIM + along, along < DIM, 0.0)
                products += vectors.to(tl.float32) * tl.load(hidden + row * DIM + along, along < DIM, 0.0).to(
                    tl.float32
                )
            scores = tl.sum(products, 1)
            if bias is not None:
                scores += tl.load(bias + label).to(tl.float32)
            count = _append(keys, count, tl.where(column < columns, _key(scores, label), LOWEST_KEY), limit)
            first += BLOCK_LABELS
        tl.debug_barrier()
        count, limit, cut = _prune(keys, count, limit, cut, size, radius, reach, BLOCK)
        tl.debug_barrier()
        is_done = first >= columns
    tl.store(counts + row, count)
    tl.store(counts_before + row, count)
    tl.store(limits + row, limit)
    tl.store(cuts + row, cut)
    for start in range(0, size, BLOCK):
        at, kept = start + tl.arange(0, BLOCK), _load_keys(keys, start, count, BLOCK)
        tl.store(out_scores + row * size + at, _score_of(kept), at < size)
        tl.store(out_ids + row * size + at, tl.where(at < count, _label_of(kept), LAST_ID), at < size)


def _rounds(labels: int, first_round_labels: int) -> list[tuple[int, int, int]]:
    """List each round's count of labels, its stride, and 1 if it skips the labels of earlier rounds or else 0."""
    rounds, stride = [], 1
    while (multiples := triton.cdiv(labels, stride)) > first_round_labels:
        rounds.append((multiples - triton.cdiv(multiples, GROWTH), stride, 1))
        stride *= GROWTH
    return [(multiples, stride, 0), *reversed(rounds)]


def buffer_capacity(size: int) -> int:
    """Return the room in a row's buffer: what a round appends on average, and six standard deviations more."""
    return GROWTH * (size + 6 * math.isqrt(size) + 16) + FIRST_ROUND_LABELS + BLOCK_LABELS


def product_candidates(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, size: int, radius: float, reach: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fields of `Candidates`, with `size` columns. The operands are contiguous and not empty."""
    # The interpreter cannot multiply bfloat16.
    is_narrow = hidden.dtype == weight.dtype == torch.bfloat16 and not is_interpreting_triton()
    hidden = hidden if is_narrow else hidden.float()
    (rows, dim), capacity = hidden.shape, min(buffer_capacity(size), len(weight) + size + BLOCK_LABELS)
    keys = hidden.new_empty((rows, capacity), dtype=torch.int64)
    limits = hidden.new_full((rows,), LOWEST_KEY.value, dtype=torch.int64)
    counts, counts_before = (hidden.new_zeros(rows, dtype=torch.int32) for _ in range(2))
    cuts = hidden.new_full((rows,), -math.inf, dtype=torch.float32)
    scores, ids = (hidden.new_empty((rows, size), dtype=dtype) for dtype in (torch.float32, torch.int32))
    shared = (hidden, weight, bias, keys, counts, limits)
    block_rows = min(BLOCK_ROWS, max(16, triton.next_power_of_2(rows)))
    blocks = (block_rows, BLOCK_LABELS, BLOCK_BYTES // hidden.element_size())
    precision = "tf32" if allows_tf32() else "ieee"
    for columns, stride, skips in _rounds(len(weight), max(size, FIRST_ROUND_LABELS)):
        this_round = (columns, stride, skips, capacity)
        programs = triton.cdiv(rows, block_rows) * triton.cdiv(columns, BLOCK_LABELS)
        _collect[(programs,)](*shared, rows, *this_round, dim, GROWTH, precision, *blocks, **COLLECT_OPTIONS)
        results = (counts_before, cuts, scores, ids)
        _select[(rows,)](*shared, *results, *this_round, size, radius, reach, dim, GROWTH, 512, BLOCK_LABELS, 32)
    ids, order = ids.sort(dim=1)
    return scores.gather(1, order), ids.long().masked_fill_(ids == LAST_ID.value, -1), cuts
