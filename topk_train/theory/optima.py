"""The minimisers of each surrogate's expected loss, and the distributions for which they give the right top k."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from topk_train.theory.arguments import (
    LOSSES,
    PAPER_LOSSES,
    as_distribution,
    as_rank_weights,
    as_scores,
    broadcast,
    check_k,
    check_name,
    check_smoothing,
)
from topk_train.theory.discrete import discrete_loss, embed
from topk_train.theory.topk import argmax_link, descending, scatter_by_rank, tail_sums

TIE_TOLERANCE = 1e-12  # Relative. A p on a boundary, such as (.4, .2, .2, .2), must not fall to a side by rounding.


def _exceeds(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left > right + TIE_TOLERANCE * np.abs(right)


def _first_least(costs: np.ndarray) -> np.ndarray:
    return np.argmax(~_exceeds(costs, costs.min(axis=-1, keepdims=True)), axis=-1)


def _l2_levels(top: np.ndarray, tails: np.ndarray, k: int) -> np.ndarray:
    shares = tails[..., :k] / (k - np.arange(k))
    high = np.logical_and.accumulate(_exceeds(top, shares), axis=-1)  # Eq. 15. Never true at rank k.
    high[..., -1] = False
    share = np.take_along_axis(shares, high.sum(axis=-1, keepdims=True), axis=-1)
    listed = _exceeds(top, share * k / (k + 1))  # Eq. 16, with the factor k that it loses in print.
    return listed.astype(np.int64) + (high & (listed.sum(axis=-1, keepdims=True) > 1))


def _l3_levels(top: np.ndarray, tails: np.ndarray, k: int) -> np.ndarray:
    # A report is a chain of nested prefixes of the ranking. cost[a] is V(a) − 1 for the best chain ending in size a.
    cost = np.full(tails.shape, -1.0)
    previous = np.zeros(tails.shape, dtype=np.int64)
    for size in range(1, k + 1):
        choices = size * tails[..., :size] + cost[..., :size]
        previous[..., size] = _first_least(choices)
        cost[..., size] = choices.min(axis=-1)
    sizes = _first_least(cost + (k + 1) * tails)[..., None]
    levels = np.zeros(top.shape, dtype=np.int64)
    while sizes.any():
        levels += np.arange(k) < sizes
        sizes = np.take_along_axis(previous, sizes, axis=-1)
    return levels


def _l4_levels(top: np.ndarray, tails: np.ndarray, k: int) -> np.ndarray:
    worth_adding = _exceeds(top, tails[..., :k] / (k + 1 - np.arange(k)))  # Eq. 24.
    return np.logical_and.accumulate(worth_adding, axis=-1).astype(np.int64)


def _ranked_levels(name: str, p: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The optimal report's levels for the k likeliest labels in order, and 1 − σ_j for j = 0..k."""
    check_name(name, PAPER_LOSSES)
    check_k(k, p.shape[-1])
    ordered = descending(p)
    top, tails = ordered[..., :k], tail_sums(ordered, k)
    if name == "lk":
        return np.ones(top.shape, dtype=np.int64), tails
    return {"l2": _l2_levels, "l3": _l3_levels, "l4": _l4_levels}[name](top, tails, k), tails


def optimal_report(name: str, p: ArrayLike, k: int) -> np.ndarray:
    """Return a report with the least expected discrete loss; of several, one with the fewest labels and lowest ids.

    >>> optimal_report("lk", [0.125, 0.5, 0.375], k=2)
    array([0, 1, 1])
    """
    p = as_distribution(p)
    levels, _ = _ranked_levels(name, p, k)
    return scatter_by_rank(levels, argmax_link(p, k), p.shape[-1])


def minimiser(name: str, p: ArrayLike, k: int) -> np.ndarray:
    """Scores with the least expected surrogate loss: the embedded `optimal_report`. Any shift of them is as good.

    >>> minimiser("l2", [0.35, 0.2, 0.17, 0.15, 0.13], k=3)
    array([1., 0., 0., 0., 0.])
    """
    return embed(name, optimal_report(name, p, k), k)


def is_consistent(name: str, p: ArrayLike, k: int) -> np.ndarray | bool:
    """Whether p lies in the region P2, P3 or P4, where no minimiser ties at rank k. Always true for "lk".

    Inside the region every minimiser has zero top-k regret. Outside it one has regret under some order of breaking
    ties, unless p itself ties at rank k. Returns a bool for one distribution and an array for several.

    >>> [is_consistent(name, [0.35, 0.2, 0.17, 0.15, 0.13], k=3) for name in ("l2", "lk")]
    [False, True]
    """
    levels, _ = _ranked_levels(name, as_distribution(p), k)
    inside = levels[..., -1] > 0
    return inside if inside.ndim else bool(inside)


def _entropy_terms(p: np.ndarray) -> np.ndarray:
    return -p * np.log(np.where(p > 0, p, 1))


def least_expected_loss(
    name: str, p: ArrayLike, k: int, smoothing: float = 1.0, rank_weights: Sequence[float] | None = None
) -> np.ndarray:
    """The infimum over all scores of the expected loss under p.

    Labels of probability 0 do not change it, so p may hold just its non-zero entries, padded to more than k.
    Only "lk_smooth" and "lk_sparse" read `smoothing`. Only "lk_ranked" reads `rank_weights`, whose entry j − 1 weighs
    top-j.

    >>> print(least_expected_loss("lk", [0.125, 0.5, 0.375], k=2))
    0.125
    """
    check_name(name, LOSSES)
    p = as_distribution(p)
    if name == "cross_entropy":
        return _entropy_terms(p).sum(axis=-1)
    if name == "bce":
        return (_entropy_terms(p) + _entropy_terms(1 - p)).sum(axis=-1)
    levels, tails = _ranked_levels(name if name in PAPER_LOSSES else "lk", p, k)
    if name == "lk_ranked":
        return tails[..., 1:] @ as_rank_weights(rank_weights, k)
    if name in ("lk_smooth", "lk_sparse"):
        check_smoothing(smoothing)
        spread = _entropy_terms(p).sum(axis=-1) if name == "lk_smooth" else (1 - (p * p).sum(axis=-1)) / 2
        return tails[..., k] + smoothing * spread
    # The labels after rank k all have the same loss, so they count as one.
    merged_p = np.concatenate([descending(p)[..., :k], tails[..., k:]], axis=-1)
    merged_report = np.concatenate([levels, np.zeros_like(levels[..., :1])], axis=-1)
    return (merged_p * discrete_loss(name, merged_report, k)).sum(axis=-1)


def is_lk_minimiser(scores: ArrayLike, p: ArrayLike, k: int, tolerance: float = 1e-9) -> np.ndarray | bool:
    """Whether `scores` lie in Lemma 4.3's set Γk(p), the minimisers of the expected Lk.

    Γk(p) is the hull of the indicators of p's top-k sets, lowered at will on labels of probability 0, plus any shift.

    >>> is_lk_minimiser([8.0, 7.25, 7.75, -50.0], [0.5, 0.25, 0.25, 0.0], k=2)
    True
    """
    scores, p = broadcast(as_scores(scores), as_distribution(p))
    check_k(k, p.shape[-1])
    kth = descending(p)[..., k - 1 : k]
    above, below, possible = _exceeds(p, kth), _exceeds(kth, p), p > 0
    # The shift is fixed by the indicators' sum over the possible labels.
    count = possible.sum(axis=-1, keepdims=True)
    point = scores - ((scores * possible).sum(axis=-1, keepdims=True) - np.minimum(count, k)) / count
    within_bounds = (point <= ~below + tolerance) & (~possible | (point >= above - tolerance))
    # With fewer than k possible labels, the others share only the places that are left.
    fits = np.maximum(point, 0).sum(axis=-1) <= k + tolerance * p.shape[-1]
    inside = within_bounds.all(axis=-1) & fits
    return inside if inside.ndim else bool(inside)
