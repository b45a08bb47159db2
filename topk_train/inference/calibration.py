"""Turns scores into the probability that a shown label is a true one."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MAX_DEPTH = 10
RIDGE = 1.0  # A standard normal prior on the weights of scaled gaps: it decides only when rows are few.


@dataclass(frozen=True)
class Calibration:
    """A logistic model of whether a shown label is a true one.

        P(true) = sigmoid(bias + Σ_i weights[i]·(score − the row's i-th best score))

    Only gaps enter, because the losses leave each row's scores free to shift. No weight is negative, so a better
    score never gets a lower probability.

    Attributes:
        weights: One for each of a row's best scores.
        bias: The log-odds of a label when all gaps are 0.
        rows: The number of validation rows that it was fitted on.
    """

    weights: tuple[float, ...]
    bias: float
    rows: int

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """The calibration with these fields. Raises `ValueError` unless they are finite numbers."""
        calibration = cls(tuple(map(float, saved["weights"])), float(saved["bias"]), int(saved["rows"]))
        if not np.isfinite([*calibration.weights, calibration.bias]).all():
            raise ValueError("its calibration is not finite")
        return calibration

    @property
    def depth(self) -> int:
        """How many of a row's best scores `probabilities` reads."""
        return len(self.weights)

    def probabilities(self, scores: np.ndarray, top_scores: np.ndarray) -> np.ndarray:
        """The probability that each scored label is a true one.

        Args:
            scores: Shape (…, n).
            top_scores: The row's best scores over all labels, best first, shape (…, depth or more).

        Returns:
            Shape (…, n).

        Example:
            >>> Calibration((1.0,), 0.0, 100).probabilities(np.array([2.0, 1.0]), np.array([2.0])).round(2)
            array([0.5 , 0.27])
        """
        weights = np.array(self.weights)
        reference = (top_scores[..., : self.depth] * weights).sum(axis=-1, keepdims=True)
        logits = self.bias + weights.sum() * scores.astype(np.float64) - reference
        return np.exp(-np.logaddexp(0, -logits))


def fit_calibration(top_scores: np.ndarray, hits: np.ndarray) -> Calibration:
    """Fit a `Calibration` to validation rows, by logistic regression.

    Args:
        top_scores: Each row's best scores, best first, shape (rows, width).
        hits: Whether each of these labels is a true one, shape (rows, width).
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    if np.ndim(top_scores) != 2 or np.shape(top_scores) != np.shape(hits):
        raise ValueError(f"scores and hits must both be (rows, width), got {np.shape(top_scores)} and {np.shape(hits)}")
    scores, hits = np.asarray(top_scores, np.float64), np.asarray(hits, bool)
    filled = np.isfinite(scores).any(axis=0)  # A ranking is padded when the model has few labels.
    scores, hits = scores[:, filled], hits[:, filled]
    finite = np.isfinite(scores).all(axis=1)
    scores, hits = scores[finite], hits[finite]
    if scores.size == 0:
        return Calibration((), 0.0, 0)

    scale = float(np.mean(scores[:, 0] - scores[:, -1])) or 1.0
    scores = (scores - scores[:, :1]) / scale
    best = scores[:, :MAX_DEPTH]
    # Platt's targets: with all hits or none, the fit stays finite and short of certainty.
    positives, negatives = hits.sum(), (~hits).sum()
    targets = np.where(hits, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        bias, weights = parameters[0], parameters[1:]
        logits = bias + weights.sum() * scores - (best @ weights)[:, None]
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + RIDGE * (weights @ weights) / 2
        residuals = expit(logits) - targets
        weight_gradient = (residuals * scores).sum() - residuals.sum(axis=1) @ best + RIDGE * weights
        return loss / len(scores), np.append(residuals.sum(), weight_gradient) / len(scores)

    bounds = [(None, None)] + [(0, None)] * best.shape[1]
    fitted = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return Calibration(tuple((fitted[1:] / scale).tolist()), float(fitted[0]), len(scores))
