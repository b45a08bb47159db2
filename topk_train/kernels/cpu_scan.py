"""The numba kernel behind `candidates.find_candidates`.

Each row has a buffer of candidates and a threshold. A score above the threshold is appended to the buffer. Whenever
the buffer has doubled it is pruned, which raises the threshold, so most scores cost a single SIMD comparison.

`max_kept`, `radius` and `max_gap` are the `size`, `radius` and `reach` of a `CandidateRule`.
"""

import numpy as np
from numba import njit, prange

from topk_train.kernels.simd import MASK_LANES, above_mask, lowest_bit

BLOCK_SIZE = MASK_LANES  # This many scores are compared at once. Most blocks hold no candidate.
INITIAL_SAMPLE = 4096  # A row's first threshold is found from this many scores.
MIN_NEW_CANDIDATES = 64  # Fewer new candidates than this are not worth a pruning pass.


@njit(cache=True)
def _just_under(value: float) -> float:
    """Return a number slightly under `value`, which stays under it when rounded to float32."""
    return value - abs(value) * 2.4e-7 - 1e-30


@njit(cache=True, fastmath={"nnan", "nsz", "reassoc"})
def _maximum(values: np.ndarray) -> float:
    """Return the largest value. With a NaN the result is arbitrary, but a NaN spoils the row in any case."""
    top = values[0]
    for j in range(len(values)):
        top = values[j] if values[j] > top else top
    return top


@njit(cache=True, fastmath={"reassoc"})
def _excess_over(values: np.ndarray, threshold: float, zero: float) -> tuple[float, np.int32]:
    """Return the sum and the count of the positive values - threshold.

    `zero` has the values' dtype, so that the sum stays in that precision, which vectorises best.
    """
    total, count = zero, np.int32(0)
    for j in range(len(values)):
        excess = values[j] - threshold
        total += excess if excess > zero else zero
        count = np.int32(count + np.int32(excess > zero))
    return total, count


@njit(cache=True)
def _set_initial_threshold(
    values: np.ndarray, limits: np.ndarray, max_kept: int, radius: float, max_gap: float
) -> None:
    """Set limits[0] to a safe first threshold. A few vectorised passes cost far less than buffering every score."""
    if radius == 0:
        # Split the values into `max_kept` strips. Each strip holds a score at or over the least of their maxima.
        strip, least = len(values) // max_kept, np.inf
        for start in range(0, strip * max_kept, max(1, strip)):
            least = min(least, np.float64(_maximum(values[start : start + strip])))
        if np.isfinite(least):
            limits[0] = _just_under(least)
        return
    top = _maximum(values)
    if not np.isfinite(top):
        return
    limits[0] = _just_under(np.float64(top) - max_gap)
    for _ in range(8):
        total, count = _excess_over(values, limits[0], top - top)
        # This is a step of Michelot's iteration, shortened by more than the sum's rounding error.
        step = (total * 0.999 - radius) / max(count, 1)
        limits[0] = max(limits[0], _just_under(limits[0] + step))
        if total < 1.1 * radius:
            break


@njit(cache=True)
def _floor(values: np.ndarray, top: float, radius: float, max_gap: float) -> float:
    """Compute max(τ, top - max_gap) by Michelot's iteration, lowered slightly so that rounding loses no candidate."""
    level = -max_gap
    while True:
        total, count = 0.0, 0
        for j in range(len(values)):
            centred = np.float64(values[j]) - top
            above = centred > level
            total += centred if above else 0.0
            count += int(above)
        raised = (total - radius) / count
        if not raised > level:
            return _just_under(top + level)
        level = raised


@njit(cache=True)
def _nth_largest(values: np.ndarray, rank: int) -> float:
    """Return the value at index `rank` of the values in decreasing order, by quickselect."""
    work = values.copy()
    low, high = 0, len(work) - 1
    while low < high:
        pivot, left, right = work[(low + high) // 2], low, high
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


@njit(cache=True)
def _prune(
    values: np.ndarray, ids: np.ndarray, limits: np.ndarray, count: int, max_kept: int, radius: float, max_gap: float
) -> int:
    """Drop the candidates under the floor or beyond the best `max_kept`, in place and keeping their order.

    It updates the row's `limits`, and returns how many of the first `count` candidates remain.
    """
    top = -np.inf
    for j in range(count):
        if values[j] != values[j]:  # A NaN stays as the row's only candidate, so that the result is NaN.
            values[0], ids[0], limits[0] = values[j], ids[j], np.inf
            return 1
        top = max(top, np.float64(values[j]))
    if radius > 0 and np.isfinite(top):
        floor, kept = _floor(values[:count], top, radius, max_gap), 0
        limits[0] = max(limits[0], floor)
        for j in range(count):
            value = values[j]
            values[kept], ids[kept] = value, ids[j]
            kept += value > floor
        count = kept
    if count <= max_kept:
        return count
    cut = _nth_largest(values[:count], max_kept - 1)
    ties_allowed, kept = max_kept, 0
    for j in range(count):
        ties_allowed -= values[j] > cut
    for j in range(count):
        value = values[j]
        values[kept], ids[kept] = value, ids[j]
        kept += (value > cut) | ((value == cut) & (ties_allowed > 0))
        ties_allowed -= value == cut
    limits[0], limits[1] = max(limits[0], cut), cut
    return max_kept


@njit(cache=True, parallel=True)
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
    """Append each row's scores above its threshold to its buffer. An empty tile prunes and pads the buffers.

    Args:
        tile: Scores, shape (rows, labels).
        first: The label id of the tile's first column.
        values, ids: The buffers of candidate scores and their label ids, shape (rows, buffer size).
        counts: For each row, the candidates in its buffer now, and just after the last pruning.
        limits: For each row, its threshold and its `Candidates.cut`.
    """
    width = tile.shape[1]
    for row in prange(len(tile)):
        scores, row_values, row_ids, row_limits = tile[row], values[row], ids[row], limits[row]
        count, last_count = counts[row, 0], counts[row, 1]
        if width and row_limits[0] == -np.inf:
            _set_initial_threshold(scores[:INITIAL_SAMPLE], row_limits, max_kept, radius, max_gap)
        for start in range(0, width, BLOCK_SIZE):
            hits = 0  # Bit j is set if scores[start + j] is above the threshold, or is NaN.
            if start + BLOCK_SIZE <= width:
                hits = above_mask(scores, start, row_limits[0])
            else:
                for j in range(width - start):
                    hits |= int(not scores[start + j] <= row_limits[0]) << j
            if hits:
                while hits:
                    column = start + lowest_bit(hits)
                    row_values[count], row_ids[count] = scores[column], first + column
                    count, hits = count + 1, hits & (hits - 1)
                if count >= last_count + max(last_count, MIN_NEW_CANDIDATES):
                    count = last_count = _prune(row_values, row_ids, row_limits, count, max_kept, radius, max_gap)
        if width == 0:
            count = _prune(row_values, row_ids, row_limits, count, max_kept, radius, max_gap)
            for j in range(count, max_kept):
                row_values[j], row_ids[j] = -np.inf, -1
        counts[row, 0], counts[row, 1] = count, last_count
