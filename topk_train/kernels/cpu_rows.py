"""The compiled update of a table's touched rows."""

import numpy as np
from numba import njit, prange

from topk_train.kernels.simd import LINE, prefetch

CHUNKS = 16


@njit(cache=True)
def _chain(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Link the pairs that share an id: one pair for each distinct id, and each pair's successor or -1."""
    size = 16
    while size < 2 * len(ids):
        size *= 2
    slots = np.full(size, -1, np.int32)
    heads, successors, distinct = np.empty(len(ids), np.int32), np.full(len(ids), -1, np.int32), 0
    for pair in range(len(ids)):
        slot = ((ids[pair] * 2654435761) >> 7) & (size - 1)
        while slots[slot] >= 0 and ids[slots[slot]] != ids[pair]:
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            heads[distinct] = pair
            distinct += 1
        else:
            successors[slots[slot]] = pair
        slots[slot] = pair
    return heads[:distinct], successors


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
    """Sum each row's gradient and apply it at once: row-wise Adagrad, or SGD when `squares` is empty."""
    heads, successors = _chain(ids)
    dim = weight.shape[1]
    for chunk in prange(CHUNKS):
        gradient, factors = np.empty(dim, weight.dtype), np.zeros(3, weight.dtype)
        # Early ids are the frequent ones, with the longest chains, so deal them out in turn.
        for head in range(np.int64(chunk), len(heads), CHUNKS):
            ahead = ids[heads[min(head + CHUNKS, len(heads) - 1)]]
            for j in range(0, dim, LINE):
                prefetch(weight, ahead * dim + j)
            pair = heads[head]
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
