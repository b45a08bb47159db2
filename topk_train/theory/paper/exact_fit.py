"""The linear model with the least mean Lk on a training set, found by linear programming."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog

from topk_train.errors import UserError
from topk_train.theory.paper.gradients import score_gradient
from topk_train.theory.surrogates import surrogate_loss

MAX_CUTS = 2_000


@dataclass(frozen=True)
class ExactFit:
    weight: np.ndarray  # (labels, features)
    loss: float
    lower_bound: float  # No linear model has a lower loss.


def _lowest_point(cuts: list[np.ndarray], centre: np.ndarray, radius: float) -> tuple[np.ndarray, float]:
    """Minimise the maximum of 0 and the affine `cuts`, each a slope then an intercept, in a box."""
    table = np.array(cuts)
    bounds = [*((value - radius, value + radius) for value in centre), (0, None)]
    below = np.column_stack([table[:, :-1], -np.ones(len(table))])
    result = linprog(np.r_[np.zeros(len(centre)), 1], below, -table[:, -1], bounds=bounds, options={"presolve": False})
    if not result.success:
        raise UserError(f"the exact fit's linear program failed ({result.message}); try another weak_spot.alpha")
    return result.x[:-1], result.fun


def fit_lk_exactly(features: np.ndarray, labels: np.ndarray, num_labels: int, k: int, gap: float = 1e-5) -> ExactFit:
    """Minimise the mean Lk of `features` · weightᵀ to within `gap`. Features that sum to 1 need no bias.

    The whole program has six variables a row, and is slow to solve at once. So its cutting planes are added one at
    a time, inside a trust region, until the cuts alone prove the gap.
    """
    one_hot = np.eye(num_labels)[labels].T
    # Whitened features keep the trust region round. Lk ignores shifts, so label 0 keeps the score 0.
    basis, singular_values, directions = np.linalg.svd(features / np.sqrt(len(features)), full_matrices=False)
    kept = singular_values > 1e-9
    white, unwhiten = basis[:, kept] * np.sqrt(len(features)), directions[kept] / singular_values[kept, None]

    def to_weight(point: np.ndarray) -> np.ndarray:
        return np.vstack([np.zeros(white.shape[1]), point.reshape(num_labels - 1, -1)])

    point = best = np.zeros((num_labels - 1) * white.shape[1])
    cuts, least, radius = [], np.inf, 0.1
    for _ in range(MAX_CUTS):
        scores = to_weight(point) @ white.T
        loss = float((surrogate_loss("lk", scores.T, k) * one_hot.T).sum() / len(white))
        slope = (score_gradient("lk", scores, one_hot, k)[1:] @ white).ravel() / len(white)
        cuts.append(np.r_[slope, loss - slope @ point])
        radius *= 1.3 if loss < least else 0.9
        if loss < least:
            best, least = point, loss
        point, hoped_for = _lowest_point(cuts, best, radius)
        if least - hoped_for < gap:
            point, lower_bound = _lowest_point(cuts, best, np.inf)
            if least - lower_bound < gap:
                return ExactFit(to_weight(best) @ unwhiten, least, lower_bound)
            radius *= 2
    raise UserError(f"the exact fit did not converge in {MAX_CUTS} cuts; try another weak_spot.alpha")
