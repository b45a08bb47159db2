"""Each surrogate's subgradient for a handful of labels and very many rows.

Labels are the first axis here, and every step is an elementwise operation on whole rows of the array. With five labels
that is several times faster than sorting along the last axis. Smoothing is 1, and ranked Lk is half top-1.
"""

from itertools import accumulate, combinations

import numpy as np

LOWEST_EXPONENT = -30.0  # Keeps float32 clear of denormals, which are slow.


def ranks(scores: np.ndarray) -> np.ndarray:
    """Return each label's rank, from 0 for the best, with ties to the lowest label."""
    positions = np.zeros(scores.shape, dtype=np.int8)
    for first, second in combinations(range(len(scores)), 2):
        wins = scores[first] >= scores[second]
        positions[second] += wins.view(np.int8)
        positions[first] += (~wins).view(np.int8)
    return positions


def _descending(scores: np.ndarray) -> list[np.ndarray]:
    rows = list(scores)
    for first, second in combinations(range(len(rows)), 2):
        rows[first], rows[second] = np.maximum(rows[first], rows[second]), np.minimum(rows[first], rows[second])
    return rows


def _threshold(ordered: list[np.ndarray], mass: int) -> np.ndarray:
    """The τ with Σ (u_i − τ)₊ = mass."""
    return np.max([(total - mass) / size for size, total in enumerate(accumulate(ordered), start=1)], axis=0)


def _softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(np.maximum(scores - scores.max(axis=0), LOWEST_EXPONENT))
    return powers / powers.sum(axis=0)


def _hinge_gradient(name: str, scores: np.ndarray, one_hot: np.ndarray, k: int) -> np.ndarray:
    margins = scores - one_hot + (1 - (scores * one_hot).sum(axis=0))
    chosen = ranks(margins - one_hot * 1e30 if name == "l4" else margins) < k
    chosen &= margins > 0 if name == "l3" else (margins * chosen).sum(axis=0) > 0
    shares = chosen.astype(scores.dtype) / k
    return shares - one_hot * shares.sum(axis=0)


def _uniform_estimate(scores: np.ndarray, cutoffs: list[int]) -> np.ndarray:
    """p̂ of the mean of the top-j losses over j in `cutoffs`: uniform on the best count of leading labels."""
    best, count = np.full_like(scores[0], -np.inf), np.zeros(scores.shape[1:], dtype=np.int8)
    for size, total in enumerate(accumulate(_descending(scores)), start=1):
        height = total / size + sum(max(1 - j / size, 0) for j in cutoffs) / len(cutoffs)
        count = np.maximum(count, (height > best).view(np.int8) * size)
        best = np.maximum(best, height)
    return (ranks(scores) < count).astype(scores.dtype) / count.astype(scores.dtype)


def _smooth_estimate(name: str, scores: np.ndarray, k: int) -> np.ndarray:
    ordered = _descending(scores)
    cut = np.min([_threshold(ordered[full:], k - full) for full in range(k)], axis=0)
    residual = scores - np.clip(scores - cut, 0, 1)
    if name == "lk_smooth":
        return _softmax(residual)
    return np.maximum(residual - _threshold(_descending(residual), 1), 0)


def score_gradient(name: str, scores: np.ndarray, one_hot: np.ndarray, k: int) -> np.ndarray:
    """The subgradient of each row's loss in its scores. Both arrays have shape (labels, ...)."""
    if name in ("l2", "l3", "l4"):
        return _hinge_gradient(name, scores, one_hot, k)
    if name in ("lk", "lk_ranked"):
        estimate = _uniform_estimate(scores, [k] if name == "lk" else [1, k])
    elif name in ("lk_smooth", "lk_sparse"):
        estimate = _smooth_estimate(name, scores, k)
    elif name == "cross_entropy":
        estimate = _softmax(scores)
    else:
        estimate = (1 + np.tanh(scores / 2)) / 2
    return estimate - one_hot
