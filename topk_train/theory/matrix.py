"""Theorem 4.1: the consistent polyhedral surrogate of any loss matrix, with a calibrated link."""

import numpy as np
from numpy.typing import ArrayLike

from topk_train.errors import UserError
from topk_train.theory.arguments import as_scores

MAX_LABELS, MAX_REPORTS = 64, 256
MAX_VERTICES = 10_000  # Their count can grow exponentially with the labels.
ADVICE = "merge labels or reports, or use lk_loss for the top-k loss"
TOLERANCE = 1e-12  # Relative to the spread of the costs.


def abstain_matrix(num_labels: int, cost: float) -> np.ndarray:
    """The 0–1 loss with one more report, number `num_labels`, that abstains at `cost`.

    >>> abstain_matrix(2, cost=0.25).tolist()
    [[0.0, 1.0], [1.0, 0.0], [0.25, 0.25]]
    """
    return np.vstack([1 - np.eye(num_labels), np.full(num_labels, cost)])


def _as_loss_matrix(loss_matrix: ArrayLike) -> np.ndarray:
    costs = as_scores(loss_matrix, "the loss matrix").copy()
    if costs.ndim != 2 or len(costs) < 2:
        raise UserError(f"the loss matrix must have shape (reports, labels), at least 2 of each, got {costs.shape}")
    if costs.shape[1] > MAX_LABELS or len(costs) > MAX_REPORTS:
        raise UserError(
            f"the loss matrix may have at most {MAX_REPORTS} reports and {MAX_LABELS} labels, got {costs.shape}; "
            + ADVICE
        )
    if (costs == costs[0]).all():
        raise UserError("all rows of the loss matrix are equal, so there is nothing to decide; give a row per report")
    return costs


def _neighbours(tight: np.ndarray, point: int, num_labels: int) -> np.ndarray:
    """The points that share an edge with `point`: no third point meets all the constraints that both meet."""
    shared = tight[:, tight[point]]
    near = np.flatnonzero(shared.sum(axis=1) >= num_labels - 1)
    common = shared[near].astype(np.float32)
    return near[(common @ (1 - common).T == 0).sum(axis=1) == 2]


def _bayes_vertices(costs: np.ndarray) -> np.ndarray:
    """The distributions at the vertices of {(p, t) : t ≤ min_r ⟨p, costs_r⟩}, cutting by one report at a time.

    This is the double description method. Qhull is no substitute: on symmetric matrices, such as top-2 of 12 labels,
    it stalls and cannot be stopped.
    """
    n = costs.shape[1]
    costs = costs[np.argsort(costs.mean(axis=1), kind="stable")]  # Safe reports first: they keep the count low.
    # The first point is the direction straight down. `tight` has a column for each p_i ≥ 0 and each report so far.
    points = np.vstack([np.r_[np.zeros(n), -1], np.column_stack([np.eye(n), costs[0]])])
    tight = np.column_stack([points[:, :n] == 0, np.arange(n + 1) > 0])
    for row in costs[1:]:
        slack = points @ np.r_[row, -1]
        tight_now, kept = np.abs(slack) <= TOLERANCE, slack >= -TOLERANCE
        new_points, new_tight = [points[kept]], [np.column_stack([tight, tight_now])[kept]]
        count = kept.sum()
        for cut in np.flatnonzero(~kept).tolist():
            ends = _neighbours(tight, cut, n)
            ends = ends[slack[ends] > TOLERANCE]
            crossings = slack[ends, None] * points[cut] - slack[cut] * points[ends]
            new_points.append(crossings / crossings[:, :n].sum(axis=1, keepdims=True))
            new_tight.append(np.column_stack([tight[ends] & tight[cut], np.ones(len(ends), dtype=bool)]))
            count += len(ends)
            if count > MAX_VERTICES:
                raise UserError(f"this loss matrix needs a surrogate of over {MAX_VERTICES:,} linear pieces; {ADVICE}")
        points, tight = np.concatenate(new_points), np.concatenate(new_tight)
    return points[1:, :n]


class MatrixSurrogate:
    """A consistent convex surrogate for any loss matrix of shape (reports, labels).

        L(u, y) = max over p of {⟨p, u⟩ + Bayes risk(p)} − u_y

    The maximum is reached at one of finitely many `vertices`, found once. The loss is then one matrix product and a
    maximum, and its subgradient is the best vertex minus e_y.

    >>> surrogate = MatrixSurrogate(abstain_matrix(3, cost=0.25))
    >>> surrogate.link([[0.0, 1.0, 0.0], [0.1, 0.0, 0.0]])
    array([1, 3])
    """

    def __init__(self, loss_matrix: ArrayLike) -> None:
        self.loss_matrix = _as_loss_matrix(loss_matrix)
        # Taking a constant off each label's column changes no regret and moves no vertex.
        excess = self.loss_matrix - self.loss_matrix.min(axis=0)
        self._spread = excess.max()
        self.vertices = _bayes_vertices(excess / self._spread)
        self.risks = (self.vertices @ self.loss_matrix.T).min(axis=1)
        expected = excess @ self.vertices.T / self._spread
        regrets = expected - expected.min(axis=0)
        self._regrets = np.where(regrets > TOLERANCE, regrets, 0)

    def _vertex_values(self, scores: np.ndarray) -> np.ndarray:
        """Compute ⟨p, u⟩ + Bayes risk(p) at each vertex p."""
        if scores.shape[-1] != self.loss_matrix.shape[1]:
            raise UserError(f"scores must have one entry per label, {self.loss_matrix.shape[1]}, got {scores.shape}")
        return scores @ self.vertices.T + self.risks

    def loss(self, scores: ArrayLike) -> np.ndarray:
        """The loss of `scores` for each true label, shape (..., labels)."""
        scores = as_scores(scores)
        return self._vertex_values(scores).max(axis=-1, keepdims=True) - scores

    def embed(self, report: ArrayLike) -> np.ndarray:
        """The scores at which the loss equals row `report` of the matrix, if that row is optimal for some p."""
        return -self.loss_matrix[np.asarray(report)]

    def link(self, scores: ArrayLike) -> np.ndarray:
        """The row of the matrix that `scores` stand for, shape (...).

        It is the report with the least worst ratio of its regret to the surrogate regret. Both regrets are linear
        between the vertices, so the worst p is a vertex. The ratio is at most min(reports, labels).
        """
        values = self._vertex_values(as_scores(scores)) / self._spread
        closeness = 1 / (values.max(axis=-1, keepdims=True) - values + TOLERANCE)
        return np.argmin([(closeness * regrets).max(axis=-1) for regrets in self._regrets], axis=0)
