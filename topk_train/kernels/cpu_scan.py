"""The compiled scan that keeps each row's candidates as tiles of scores stream past."""

import numpy as np
from numba import njit, prange

BLOCK = 64  # Scores tested at once; most blocks hold no candidate and are skipped.
SLACK = 32  # Fewest new candidates that are worth a pruning pass.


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
            count += above
        raised = (total - radius) / count
        if not raised > level:
            return top + level - abs(top + level) * 2.4e-7 - 1e-30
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
        for start in range(0, width, BLOCK):
            block, gate, hits = line[start : start + BLOCK], limit[0], np.int32(0)
            for j in range(len(block)):
                hits = np.int32(hits | np.int32(not block[j] <= gate))
            if hits:
                for j in range(len(block)):
                    held[count], held_ids[count] = block[j], first + start + j
                    count += not block[j] <= gate
                if count >= pruned + max(pruned, SLACK):
                    count = pruned = _prune(held, held_ids, limit, count, keep, radius, reach)
        if width == 0:
            count = _prune(held, held_ids, limit, count, keep, radius, reach)
            for j in range(count, keep):
                held[j], held_ids[j] = -np.inf, -1
        counts[row, 0], counts[row, 1] = count, pruned
