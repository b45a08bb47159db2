"""Checks and converts the arguments that the theory's functions share. Labels are always the last axis."""

from collections.abc import Collection, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from topk_train.errors import UserError

PAPER_LOSSES = ("l2", "l3", "l4", "lk")
LOSSES = (*PAPER_LOSSES, "lk_smooth", "lk_sparse", "lk_ranked", "cross_entropy", "bce")
SUM_TOLERANCE = 1e-4  # Admits distributions that were computed in float32.


def check_name(name: str, allowed: Collection[str]) -> None:
    if name not in allowed:
        raise UserError(f"the loss must be one of {', '.join(allowed)}, got {name!r}")


def check_k(k: int, num_labels: int) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k < num_labels:
        raise UserError(f"k must be an integer from 1 to {num_labels - 1} for {num_labels} labels, got {k!r}")


def check_smoothing(smoothing: float) -> None:
    if not 0 <= smoothing < np.inf:
        raise UserError(f"smoothing must be finite and at least 0, got {smoothing!r}")


def as_scores(scores: ArrayLike, what: str = "scores", allow_infinite: bool = False) -> np.ndarray:
    """Convert to a float64 array with at least two labels and no NaN. `what` names the argument in messages."""
    array = np.asarray(scores, dtype=np.float64)
    if array.ndim == 0 or array.shape[-1] < 2:
        raise UserError(f"{what} must have at least 2 labels on the last axis, got shape {array.shape}")
    if np.isnan(array).any():
        raise UserError(f"{what} must not hold NaN")
    if not allow_infinite and np.isinf(array).any():
        raise UserError(f"{what} must be finite")
    return array


def as_distribution(p: ArrayLike) -> np.ndarray:
    """Convert to float64 distributions that sum to exactly 1, or raise a `UserError` if they are far from that."""
    array = as_scores(p, "p")
    if (array < 0).any():
        raise UserError(f"p must not be negative, got {array.min():g}")
    total = array.sum(axis=-1, keepdims=True)
    wrong = np.abs(total - 1) > SUM_TOLERANCE
    if wrong.any():
        raise UserError(f"p must sum to 1 over its last axis, got {total[wrong][0]:g}; divide it by its sum")
    return array / total


def broadcast(scores: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Broadcast scores and distributions to one shape."""
    try:
        shape = np.broadcast_shapes(scores.shape, p.shape)
    except ValueError:
        raise UserError(f"scores of shape {scores.shape} do not match p of shape {p.shape}") from None
    return np.broadcast_to(scores, shape), np.broadcast_to(p, shape)


def as_rank_weights(rank_weights: Sequence[float] | None, k: int) -> np.ndarray:
    """Return the weights of top-1 to top-k, scaled to sum to 1. By default top-1 and top-k have half each."""
    weights = np.asarray(np.bincount([0, k - 1]) if rank_weights is None else rank_weights, dtype=np.float64)
    if weights.shape != (k,) or not np.isfinite(weights).all() or (weights < 0).any() or not weights.any():
        raise UserError(f"rank_weights must be {k} finite numbers, at least 0 and not all 0, got {rank_weights!r}")
    return weights / weights.sum()
