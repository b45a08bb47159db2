"""Every surrogate in plain NumPy, for all true labels at once. For analysis; training uses `topk_train.losses`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from topk_train.theory.arguments import (
    LOSSES,
    as_distribution,
    as_rank_weights,
    as_scores,
    broadcast,
    check_k,
    check_name,
    check_smoothing,
)
from topk_train.theory.optima import least_expected_loss
from topk_train.theory.topk import descending


def _threshold(ordered: np.ndarray, mass: float) -> np.ndarray:
    """The τ with Σ (u_i − τ)₊ = mass, from sorted scores."""
    return ((np.cumsum(ordered, axis=-1) - mass) / np.arange(1, ordered.shape[-1] + 1)).max(axis=-1, keepdims=True)


def _hinge(name: str, scores: np.ndarray, k: int) -> np.ndarray:
    order = np.argsort(-scores, axis=-1)[..., : k + 1]
    is_true_label = order[..., None, :] == np.arange(scores.shape[-1])[:, None]
    best_scores = np.take_along_axis(scores, order, axis=-1)[..., None, :]
    rivals = descending(np.where(is_true_label, -np.inf if name == "l4" else best_scores - 1, best_scores))[..., :k]
    margins = 1 - scores[..., None] + rivals
    return np.maximum(margins, 0).mean(axis=-1) if name == "l3" else np.maximum(margins.mean(axis=-1), 0)


def _ranked_conjugate(ordered: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the part of ranked Lk that does not depend on the true label, from sorted scores."""
    sizes = np.arange(1, ordered.shape[-1] + 1)
    risks = np.maximum(1 - np.arange(1, len(weights) + 1) / sizes[:, None], 0) @ weights
    return (np.cumsum(ordered, axis=-1) / sizes + risks).max(axis=-1, keepdims=True)


def _smooth_conjugate(name: str, ordered: np.ndarray, k: int, smoothing: float) -> np.ndarray:
    """Compute the part of smooth Lk that does not depend on the true label, from sorted scores."""
    # Project onto {0 ≤ z ≤ 1, Σ z = k}: the right count of entries at 1 is the one that gives the lowest threshold.
    cut = np.min([_threshold(ordered[..., full:], k - full) for full in range(k)], axis=0)
    residual = (ordered - np.clip(ordered - cut, 0, 1)) / smoothing
    if name == "lk_smooth":
        return 1 + smoothing * np.logaddexp.reduce(residual, axis=-1, keepdims=True)
    estimate = np.maximum(residual - _threshold(residual, 1), 0)
    return 1 + smoothing * (0.5 + (estimate * (residual - estimate / 2)).sum(axis=-1, keepdims=True))


def surrogate_loss(
    name: str, scores: ArrayLike, k: int, smoothing: float = 1.0, rank_weights: Sequence[float] | None = None
) -> np.ndarray:
    """The loss of `scores` for each true label, shape (..., n). The options are those of `least_expected_loss`.

    >>> print(surrogate_loss("lk", [1, 0.8, 0.7, 0.5, -1], k=2)[3].round(6))
    0.75
    """
    check_name(name, LOSSES)
    scores = as_scores(scores)
    if name == "cross_entropy":
        return np.logaddexp.reduce(scores, axis=-1, keepdims=True) - scores
    if name == "bce":
        return np.logaddexp(0, scores).sum(axis=-1, keepdims=True) - scores
    check_k(k, scores.shape[-1])
    if name in ("l2", "l3", "l4"):
        return _hinge(name, scores, k)
    if name in ("lk_smooth", "lk_sparse"):
        check_smoothing(smoothing)
        if smoothing > 0:
            return _smooth_conjugate(name, descending(scores), k, smoothing) - scores
    weights = as_rank_weights(rank_weights, k) if name == "lk_ranked" else (np.arange(k) == k - 1).astype(np.float64)
    return _ranked_conjugate(descending(scores), weights) - scores


def surrogate_regret(
    name: str,
    scores: ArrayLike,
    p: ArrayLike,
    k: int,
    smoothing: float = 1.0,
    rank_weights: Sequence[float] | None = None,
) -> np.ndarray:
    """Compute the expected loss of `scores` under p, minus the least that any scores reach.

    >>> print(surrogate_regret("lk", [0.0, 1.0, 1.0], [0.125, 0.5, 0.375], k=2))
    0.0
    """
    scores, p = as_scores(scores), as_distribution(p)
    losses, weights = broadcast(surrogate_loss(name, scores, k, smoothing, rank_weights), p)
    return (losses * weights).sum(axis=-1) - least_expected_loss(name, p, k, smoothing, rank_weights)
