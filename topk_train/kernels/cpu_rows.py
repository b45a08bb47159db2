"""The numba kernel behind `rows.descend`."""

import numpy as np
from numba import njit, prange

from topk_train.kernels.simd import CACHE_LINE_FLOATS, prefetch

PARALLEL_CHUNKS = 16


@njit(cache=True)
def _link_equal_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group the entries of `ids` that are equal into linked lists, using a hash table.

    Returns:
        The first entry of each list, and for every entry the next one in its list, or -1.
    """
    size = 16
    while size < 2 * len(ids):
        size *= 2
    slots = np.full(size, -1, np.int32)
    first_pairs, successors, distinct = np.empty(len(ids), np.int32), np.full(len(ids), -1, np.int32), 0
    for pair in range(len(ids)):
        slot = ((ids[pair] * 2654435761) >> 7) & (size - 1)
        while slots[slot] >= 0 and ids[slots[slot]] != ids[pair]:
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            first_pairs[distinct] = pair
            distinct += 1
        else:
            successors[slots[slot]] = pair
        slots[slot] = pair
    return first_pairs[:distinct], successors


@njit(cache=True, parallel=True, fastmath={"reassoc", "contract"})
def descend(
    weight: np.ndarray,
    squares: np.ndarray,
    ids: np.ndarray,
    sources: np.ndarray,
    coefs: np.ndarray,
    basis: np.ndarray,
    rate: float,
    decay: float,
    epsilon: float,
) -> None:
    """Sum each touched row's gradient and apply it: row-wise Adagrad, or SGD when `squares` is empty.

    `ids`, `sources`, `coefs` and `basis` are the fields of a `RowGradient`. Each row is updated by one thread alone.
    """
    first_pairs, successors = _link_equal_ids(ids)
    dim = weight.shape[1]
    for chunk in prange(PARALLEL_CHUNKS):
        # Storing scalars in `factors` casts them to the weight's dtype, which keeps float32 loops in float32.
        gradient, factors = np.empty(dim, weight.dtype), np.zeros(3, weight.dtype)
        # The ids that come first tend to be frequent and have long lists, so the chunks take turns.
        for group in range(np.int64(chunk), len(first_pairs), PARALLEL_CHUNKS):
            next_id = ids[first_pairs[min(group + PARALLEL_CHUNKS, len(first_pairs) - 1)]]
            for j in range(0, dim, CACHE_LINE_FLOATS):
                prefetch(weight, next_id * dim + j)
            pair = first_pairs[group]
            row = weight[ids[pair]]
            coef, source = coefs[pair], basis[sources[pair]]
            for j in range(dim):
                gradient[j] = coef * source[j]
            while successors[pair] >= 0:
                pair = successors[pair]
                coef, source = coefs[pair], basis[sources[pair]]
                for j in range(dim):
                    gradient[j] += coef * source[j]
            factors[0], factors[1] = rate, 1 - rate * decay
            if len(squares):
                square = factors[2]
                for j in range(dim):
                    square += gradient[j] * gradient[j]
                squares[ids[pair]] += square / dim
                factors[0] = rate / (np.sqrt(squares[ids[pair]]) + epsilon)
            step, shrink = factors[0], factors[1]
            for j in range(dim):
                row[j] = shrink * row[j] - step * gradient[j]
