"""The compiled scan that keeps each row's candidates as tiles of scores stream past."""

import numpy as np
from numba import njit, prange

from topk_train.kernels.simd import MASK_LANES, above_mask, lowest_bit

BLOCK = MASK_LANES  # Scores tested at once; most blocks hold no candidate.
GLANCE = 4096  # Scores from which a row's first gate is found.
SLACK = 64  # Fewest new candidates that are worth a pruning pass.


@njit(cache=True)
def _just_under(value: float) -> float:
    """Stays under `value` when rounded to float32."""
    return value - abs(value) * 2.4e-7 - 1e-30


@njit(cache=True, fastmath={"nnan", "nsz", "reassoc"})
def _peak(values: np.ndarray) -> float:
    """Arbitrary if there is a NaN, which spoils the row in any case."""
    top = values[0]
    for j in range(len(values)):
        top = values[j] if values[j] > top else top
    return top


@njit(cache=True, fastmath={"reassoc"})
def _gains(values: np.ndarray, gate: float, zero: float) -> tuple[float, np.int32]:
    """The sum and count of (values - gate)₊, in the values' own precision, which vectorises best."""
    total, count = zero, np.int32(0)
    for j in range(len(values)):
        gain = values[j] - gate
        total += gain if gain > zero else zero
        count = np.int32(count + np.int32(gain > zero))
    return total, count


@njit(cache=True)
def _open_gate(values: np.ndarray, limits: np.ndarray, keep: int, radius: float, reach: float) -> None:
    """Set a first gate from a few vectorised passes, far cheaper than admitting all scores and pruning them."""
    if radius == 0:
        # Each of `keep` strips holds a score at or over the least of their peaks.
        strip, least = len(values) // keep, np.inf
        for start in range(0, strip * keep, max(1, strip)):
            least = min(least, np.float64(_peak(values[start : start + strip])))
        if np.isfinite(least):
            limits[0] = _just_under(least)
        return
    top = _peak(values)
    if not np.isfinite(top):
        return
    limits[0] = _just_under(np.float64(top) - reach)
    for _ in range(8):
        total, count = _gains(values, limits[0], top - top)
        # Michelot's step, shortened by more than the sum's rounding error.
        step = (total * 0.999 - radius) / max(count, 1)
        limits[0] = max(limits[0], _just_under(limits[0] + step))
        if total < 1.1 * radius:
            break


@njit(cache=True)
def _floor(values: np.ndarray, top: float, radius: float, reach: float) -> float:
    """max(τ, top - reach) by Michelot's iteration, lowered by a rounding error so that no candidate is lost."""
    level = -reach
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
def _largest(values: np.ndarray, rank: int) -> float:
    """The value with `rank` others before it in decreasing order, by quickselect."""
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
    values: np.ndarray, ids: np.ndarray, limits: np.ndarray, count: int, keep: int, radius: float, reach: float
) -> int:
    """Drop what lies under the floor or beyond the best `keep`, in place and in order; update (gate, cut)."""
    top = -np.inf
    for j in range(count):
        if values[j] != values[j]:  # A NaN stays as the row's only candidate, so that the result is NaN.
            values[0], ids[0], limits[0] = values[j], ids[j], np.inf
            return 1
        top = max(top, np.float64(values[j]))
    if radius > 0 and np.isfinite(top):
        floor, kept = _floor(values[:count], top, radius, reach), 0
        limits[0] = max(limits[0], floor)
        for j in range(count):
            value = values[j]
            values[kept], ids[kept] = value, ids[j]
            kept += value > floor
        count = kept
    if count <= keep:
        return count
    cut = _largest(values[:count], keep - 1)
    ties, kept = keep, 0
    for j in range(count):
        ties -= values[j] > cut
    for j in range(count):
        value = values[j]
        values[kept], ids[kept] = value, ids[j]
        kept += (value > cut) | ((value == cut) & (ties > 0))
        ties -= value == cut
    limits[0], limits[1] = max(limits[0], cut), cut
    return keep


@njit(cache=True, parallel=True)
def scan(
    tile: np.ndarray,
    first: int,
    values: np.ndarray,
    ids: np.ndarray,
    counts: np.ndarray,
    limits: np.ndarray,
    keep: int,
    radius: float,
    reach: float,
) -> None:
    """Append the scores over each row's gate to its buffer. An empty tile prunes and pads the buffers.

    `counts[row]` is (held, held after the last pruning); `limits[row]` is (gate, cut).
    """
    width = tile.shape[1]
    for row in prange(len(tile)):
        line, held, held_ids, limit = tile[row], values[row], ids[row], limits[row]
        count, pruned = counts[row, 0], counts[row, 1]
        if width and limit[0] == -np.inf:
            _open_gate(line[:GLANCE], limit, keep, radius, reach)
        for start in range(0, width, BLOCK):
            hits = 0
            if start + BLOCK <= width:
                hits = above_mask(line, start, limit[0])
            else:
                for j in range(width - start):
                    hits |= int(not line[start + j] <= limit[0]) << j
            if hits:
                while hits:
                    place = start + lowest_bit(hits)
                    held[count], held_ids[count] = line[place], first + place
                    count, hits = count + 1, hits & (hits - 1)
                if count >= pruned + max(pruned, SLACK):
                    count = pruned = _prune(held, held_ids, limit, count, keep, radius, reach)
        if width == 0:
            count = _prune(held, held_ids, limit, count, keep, radius, reach)
            for j in range(count, keep):
                held[j], held_ids[j] = -np.inf, -1
        counts[row, 0], counts[row, 1] = count, pruned
