"""Calibrated links from each surrogate's scores to the reports of its own discrete loss.

All three hinge links follow one argument. The scores are moved, at no cost for any true label, into the region where
they are a mixture of embedded reports and the loss is the same mixture of their losses. The surrogate regret is then at
least a report's weight times its discrete regret, so the link returns the heaviest report.
"""

import numpy as np
from numpy.typing import ArrayLike

from topk_train.theory.arguments import PAPER_LOSSES, as_scores, check_name
from topk_train.theory.topk import argmax_link, descending, scatter_by_rank


def _gaps_to_next(heights: np.ndarray) -> np.ndarray:
    """How far each of the sorted `heights` stands over the next, and the last over 0."""
    return -np.diff(heights, axis=-1, append=0)


def _argmax_with_remainder(weights: np.ndarray, total: np.ndarray | float = 1.0) -> np.ndarray:
    """The index of the largest weight, counted from 1. Index 0 has what `weights` leave of `total`."""
    rest = total - weights.sum(axis=-1, keepdims=True)
    return np.argmax(np.concatenate([rest, weights], axis=-1), axis=-1, keepdims=True)


def _cap(heights: np.ndarray, count: int) -> np.ndarray:
    """Clip at the c with count·c = count − 1 + Σ min(height, c), over which a label's own loss is already 0."""
    rests = np.cumsum(heights[..., ::-1], axis=-1)[..., ::-1]
    rests = np.concatenate([rests, np.zeros_like(rests[..., :1])], axis=-1)[..., :count]
    return np.minimum(heights, ((count - 1 + rests) / (count - np.arange(count))).min(axis=-1, keepdims=True))


def _l2_levels(heights: np.ndarray, k: int) -> np.ndarray:
    # The parts of the heights under and over 1 give independent mixtures of |H ∪ M| and |H|.
    heights, ranks = _cap(heights, k), np.arange(k)
    under, over = np.minimum(heights, 1), np.maximum(heights - 1, 0)
    size = _argmax_with_remainder(_gaps_to_next(under))
    high = _argmax_with_remainder(
        _gaps_to_next(over) * (k - 1 - ranks), total=np.maximum(under.sum(axis=-1, keepdims=True) - 1, 0)
    )
    return (ranks < size).astype(np.int64) + ((ranks < high) & (size > 1))


def _l3_levels(heights: np.ndarray, k: int) -> np.ndarray:
    # With steps of at most 1, the heights are the mean of ceil(heights − t) over t in [0, 1).
    heights = np.cumsum(np.minimum(_gaps_to_next(heights), 1)[..., ::-1], axis=-1)[..., ::-1]
    breaks = np.sort(np.concatenate([heights % 1, np.zeros_like(heights[..., :1])], axis=-1), axis=-1)
    widths = np.diff(breaks, axis=-1, append=1)
    middle = np.take_along_axis(breaks + widths / 2, widths.argmax(axis=-1, keepdims=True), axis=-1)
    return np.ceil(heights - middle).astype(np.int64)


def _l4_levels(heights: np.ndarray, k: int) -> np.ndarray:
    # The first j labels are embedded at the height k / (k + 1 − j).
    ranks = np.arange(k)
    return (ranks < _argmax_with_remainder(_gaps_to_next(_cap(heights, k + 1)) * (k - ranks) / k)).astype(np.int64)


def calibrated_link(name: str, scores: ArrayLike, k: int) -> np.ndarray:
    """The report of the surrogate's own discrete loss that `scores` stand for, as levels of shape (..., n).

    For every p, its discrete regret is at most the surrogate regret times k + 1 for "l3" and "l4", k(k + 1) for "l2",
    and max(k + 1, n − k + 1) for "lk", whose link is the argmax link.

    >>> calibrated_link("l4", [1.4, 0.1, 1.6, 0.0, 0.2], k=3)
    array([1, 0, 1, 0, 0])
    """
    check_name(name, PAPER_LOSSES)
    scores = as_scores(scores)
    top_ids = argmax_link(scores, k)
    ordered = descending(scores)
    heights = ordered[..., :k] - ordered[..., k : k + 1]
    if name == "lk":
        levels = np.ones_like(top_ids)
    else:
        levels = {"l2": _l2_levels, "l3": _l3_levels, "l4": _l4_levels}[name](heights, k)
    return scatter_by_rank(levels, top_ids, scores.shape[-1])
