"""The numba kernel behind `candidates.find_candidates`.

Each row has a buffer of candidates and a threshold. A score above the threshold is appended to the buffer. Whenever
the buffer has doubled it is pruned, which raises the threshold, so most scores cost a single SIMD comparison.

`max_kept`, `radius` and `max_gap` are the `size`, `radius` and `reach` of a `CandidateRule`.
"""

import numpy as np
import torch

from topk_train.kernels.jit import claim, helper, join, team_kernel
from topk_train.kernels.simd import MASK_LANES, above_mask, excess_over, lowest_bit, maximum

BLOCK_SIZE = MASK_LANES  # This many scores are compared at once. Most blocks hold no candidate.
INITIAL_SAMPLE = 4096  # A row's first threshold is found from this many scores.
MIN_NEW_CANDIDATES = 64  # Fewer new candidates than this are not worth a pruning pass.
ROWS_PER_CLAIM = 8


@helper()
def _just_under(value: float) -> float:
    """Return a number slightly under `value`, which stays under it when rounded to float32."""
    return value - abs(value) * 2.4e-7 - 1e-30


@helper()
def set_initial_threshold(scores: np.ndarray, limits: np.ndarray, max_kept: int, radius: float, max_gap: float) -> None:
    """Set limits[0] to a safe first threshold. A few vectorised passes cost far less than buffering every score."""
    sample = len(scores) if len(scores) < INITIAL_SAMPLE else INITIAL_SAMPLE
    if radius == 0:
        # Split the sample into `max_kept` strips. Each strip holds a score at or over the least of their maxima.
        strip, least = sample // max_kept, np.inf
        for part in range(max_kept if strip else 0):
            top = maximum(scores, part * strip, strip)
            least = top if top < least else least
        if abs(least) < np.inf:
            limits[0] = _just_under(least)
        return
    peak = np.float64(maximum(scores, 0, sample))
    if abs(peak) == np.inf:
        return
    limits[0] = _just_under(peak - max_gap)
    for _ in range(8):
        total, count = excess_over(scores, sample, limits[0])
        # This is a step of Michelot's iteration, shortened by more than the sum's rounding error.
        raised = _just_under(limits[0] + (total * 0.999 - radius) / count)
        if raised > limits[0]:
            limits[0] = raised
        if total < 1.1 * radius:
            break


@helper()
def _floor(values: np.ndarray, size: int, top: float, radius: float, max_gap: float) -> float:
    """Compute max(τ, top - max_gap) by Michelot's iteration, lowered slightly so that rounding loses no candidate."""
    level = -max_gap
    while True:
        total, count = 0.0, 0
        for j in range(size):
            centred = values[j] - top
            above = centred > level
            total += centred if above else 0.0
            count += above
        raised = (total - radius) / count
        if not raised > level:
            return _just_under(top + level)
        level = raised


@helper()
def _nth_largest(values: np.ndarray, size: int, rank: int, work: np.ndarray) -> float:
    """Return the value at index `rank` of values[:size] in decreasing order, by quickselect in `work`."""
    for j in range(size):
        work[j] = values[j]
    low, high = 0, size - 1
    while low < high:
        pivot, left, right = work[(low + high) >> 1], low, high
        while left <= right:
            while work[left] > pivot:
                left += 1
            while work[right] < pivot:
                right -= 1
            if left <= right:
                work[left], work[right] = work[right], work[left]
                left, right = left + 1, right - 1
        if rank <= right:
            high = right
        elif rank >= left:
            low = left
        else:
            break
    return work[rank]


@helper()
def prune(
    values: np.ndarray,
    ids: np.ndarray,
    limits: np.ndarray,
    count: int,
    work: np.ndarray,
    max_kept: int,
    radius: float,
    max_gap: float,
) -> int:
    """Drop the candidates under the floor or beyond the best `max_kept`, in place and keeping their order.

    It updates the row's `limits`, and returns how many of the first `count` candidates remain.
    """
    for j in range(count):
        if values[j] != values[j]:  # A NaN stays as the row's only candidate, so that the result is NaN.
            values[0], ids[0], limits[0] = values[j], ids[j], np.inf
            return 1
    top = np.float64(maximum(values, 0, count))
    if radius > 0 and abs(top) < np.inf:
        floor, kept = _floor(values, count, top, radius, max_gap), 0
        if floor > limits[0]:
            limits[0] = floor
        for j in range(count):
            value = values[j]
            values[kept], ids[kept] = value, ids[j]
            kept += value > floor
        count = kept
    if count <= max_kept:
        return count
    cut = _nth_largest(values, count, max_kept - 1, work)
    ties_allowed, kept = max_kept, 0
    for j in range(count):
        ties_allowed -= values[j] > cut
    for j in range(count):
        value = values[j]
        values[kept], ids[kept] = value, ids[j]
        kept += (value > cut) | ((value == cut) & (ties_allowed > 0))
        ties_allowed -= value == cut
    limits[1] = cut
    if cut > limits[0]:
        limits[0] = cut
    return max_kept


@team_kernel()
def _scan(
    team: np.ndarray,
    tile: np.ndarray,
    first: int,
    values: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    limits: np.ndarray,
    work: np.ndarray,
    max_kept: int,
    radius: float,
    max_gap: float,
) -> None:
    worker = join(team)
    if worker < 0:
        return
    width = tile.shape[1]
    first_row = claim(team) * ROWS_PER_CLAIM
    while first_row < len(tile):
        for row in range(first_row, first_row + ROWS_PER_CLAIM):
            if row == len(tile):
                break
            scores, row_values, row_ids, row_limits = tile[row], values[row], ids[row], limits[row]
            count, last_count = counts[row, 0], counts[row, 1]
            if width and row_limits[0] == -np.inf:
                set_initial_threshold(scores, row_limits, max_kept, radius, max_gap)
            for start in range(0, width if width else 1, BLOCK_SIZE):
                hits = 0  # Bit j is set if scores[start + j] is above the threshold, or is NaN.
                if start + BLOCK_SIZE <= width:
                    hits = above_mask(scores, start, row_limits[0])
                else:
                    for j in range(width - start):
                        hits |= (not scores[start + j] <= row_limits[0]) << j
                if width and not hits:
                    continue
                while hits:
                    column = start + lowest_bit(hits)
                    row_values[count], row_ids[count] = scores[column], first + column
                    count, hits = count + 1, hits & (hits - 1)
                if width == 0 or (count >= 2 * last_count and count >= last_count + MIN_NEW_CANDIDATES):
                    count = prune(row_values, row_ids, row_limits, count, work[worker], max_kept, radius, max_gap)
                    last_count = count
            counts[row, 0], counts[row, 1] = count, last_count
        first_row = claim(team) * ROWS_PER_CLAIM


def scan(
    tile: np.ndarray,
    first: int,
    values: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    limits: np.ndarray,
    max_kept: int,
    radius: float,
    max_gap: float,
) -> None:
    """Append each row's scores above its threshold to its buffer. An empty tile prunes the buffers.

    Args:
        tile: Scores, shape (rows, labels).
        first: The label id of the tile's first column.
        values, ids: The buffers of candidate scores and their label ids, shape (rows, buffer size).
        counts: For each row, the candidates in its buffer now, and just after the last pruning.
        limits: For each row, its threshold and its `Candidates.cut`.
    """
    threads = torch.get_num_threads() if len(tile) > ROWS_PER_CLAIM else 1
    work = np.empty((threads, values.shape[1]), values.dtype)
    _scan(tile, first, values, ids, counts, limits, work, max_kept, radius, max_gap, threads=threads)


@team_kernel()
def _pad(
    team: np.ndarray, values: np.ndarray, ids: np.ndarray, counts: np.ndarray, out: np.ndarray, out_ids: np.ndarray
) -> None:
    if join(team) < 0:
        return
    row = claim(team)
    while row < len(out):
        for j in range(out.shape[1]):
            is_kept = j < counts[row]
            out[row, j], out_ids[row, j] = values[row, j] if is_kept else -np.inf, ids[row, j] if is_kept else -1
        row = claim(team)


def padded(values: np.ndarray, ids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first counts[row] entries of each row's buffers, padded with -inf and -1 to the largest count."""
    shape = (len(values), counts.max(initial=1))
    out, out_ids = np.empty(shape, values.dtype), np.empty(shape, np.int64)
    _pad(values, ids, counts.copy(), out, out_ids, threads=None if out.size >= 2**16 else 1)
    return out, out_ids
