"""The target problem: the top-k loss's link, Bayes risk and regret."""

import numpy as np
from numpy.typing import ArrayLike

from topk_train.theory.arguments import as_distribution, as_scores, broadcast, check_k


def descending(values: np.ndarray) -> np.ndarray:
    """Sort the last axis in decreasing order."""
    return np.sort(values, axis=-1)[..., ::-1]


def tail_sums(ordered: np.ndarray, k: int) -> np.ndarray:
    """Compute 1 − σ_j for j = 0..k from a sorted p, where σ_j is the sum of its j largest entries.

    It sums from the small end, so that a tiny tail keeps its digits.
    """
    tails = np.cumsum(ordered[..., ::-1], axis=-1)[..., ::-1][..., : k + 1].copy()
    tails[..., 0] = 1
    return tails


def argmax_link(scores: ArrayLike, k: int) -> np.ndarray:
    """The ids of the k largest scores, best first, with ties to the lowest id. Shape (..., k).

    >>> argmax_link([0.0, 2.0, 0.0, 1.0], k=3)
    array([1, 3, 0])
    """
    scores = as_scores(scores, allow_infinite=True)
    check_k(k, scores.shape[-1])
    return np.argsort(-scores, axis=-1, kind="stable")[..., :k]


def scatter_by_rank(values: np.ndarray, top_ids: np.ndarray, num_labels: int) -> np.ndarray:
    """Give the labels `top_ids` the `values`, and all other labels 0."""
    result = np.zeros((*top_ids.shape[:-1], num_labels), dtype=values.dtype)
    np.put_along_axis(result, top_ids, values, axis=-1)
    return result


def bayes_risk(p: ArrayLike, k: int) -> np.ndarray:
    """The least top-k error under p: 1 − σ_k(p).

    >>> print(bayes_risk([0.125, 0.5, 0.375], k=2))
    0.125
    """
    p = as_distribution(p)
    check_k(k, p.shape[-1])
    return descending(p)[..., k:].sum(axis=-1)


def regret(scores: ArrayLike, p: ArrayLike, k: int) -> np.ndarray:
    """The top-k error of the argmax link under p, minus the Bayes risk. Leading axes broadcast.

    >>> print(regret([1.0, 1.0, 0.0], [0.125, 0.5, 0.375], k=2))
    0.25
    """
    scores, p = broadcast(as_scores(scores, allow_infinite=True), as_distribution(p))
    chosen = np.take_along_axis(p, argmax_link(scores, k), axis=-1)
    # Rank by rank, so that an optimal set gives exactly 0.
    return (descending(p)[..., :k] - descending(chosen)).sum(axis=-1)
