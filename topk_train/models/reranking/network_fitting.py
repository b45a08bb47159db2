"""Fits the second stage's networks to the pools of held-out rows.

They are so small that torch's overhead would be most of a step, so the step is written out in NumPy.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from topk_train.models.reranking.network import Ensemble, EvidenceScale
from topk_train.models.reranking.pool import Pool

MEMBERS = 3
HIDDEN_UNITS = 32
ROWS_PER_STEP = 32  # For each member.
MAX_STEPS, MAX_EPOCHS, WARMUP_STEPS = 400, 20, 10
LEARNING_RATE = 0.03
ROWS_OF_PRIOR, MOST_DECAY = 2000, 2.0  # The weight decay is this over the rows, as for a prior that data outweighs.
WHITENING_FLOOR = 0.5  # Added to each variance, so that whitening does not blow noise up.
SMOOTHING, BISECTIONS = 0.5, 8

# From the (rows, width) scores, with -inf for padding, and the true candidates' weights, to the gradient of a loss.
ScoreGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]


def left_out_by(num_rows: int) -> np.ndarray:
    """For each row given to `fit_ensemble`, the member that is not fitted to it."""
    return np.arange(num_rows) % MEMBERS


def smooth_lk_gradient(scores: np.ndarray, targets: np.ndarray, k: int) -> np.ndarray:
    """The gradient of `EntropyLk(k, SMOOTHING)`. A pool is short, so a dense gradient costs nothing and learns more."""
    # The threshold t, at which clip(scores - t, 0, 1) sums to k, lies within 1 under the k-th best score.
    threshold = np.sort(scores, axis=1)[:, -k, None] - 1
    for halving in range(1, BISECTIONS + 1):
        is_low = (scores - (threshold + 0.5**halving)).clip(0, 1).sum(axis=1, keepdims=True) >= k
        threshold += is_low * np.float32(0.5**halving)
    residuals = scores - (scores - threshold).clip(0, 1)
    exponentials = np.exp((residuals - residuals.max(axis=1, keepdims=True)) / SMOOTHING)
    return exponentials * (targets.sum(axis=1) / exponentials.sum(axis=1))[:, None] - targets


def ranked_gradient(scores: np.ndarray, targets: np.ndarray, k: int) -> np.ndarray:
    """Smooth Lk at 1 and at k together, since users read the first label as well as the first k."""
    return smooth_lk_gradient(scores, targets, 1) + smooth_lk_gradient(scores, targets, k)


def weight_gradients(
    inputs: np.ndarray, weights: list[np.ndarray], score_gradient: Callable[[np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    """The gradients of W, v and u, as `Ensemble` names them, for (members, candidates, columns) inputs."""
    hidden_weights, output_weights, linear_weights = weights
    hidden = inputs @ hidden_weights
    np.maximum(hidden, 0, out=hidden)
    of_scores = score_gradient(hidden @ output_weights + inputs @ linear_weights).reshape(len(inputs), -1, 1)
    of_hidden = (inputs.mT @ (of_scores * (hidden > 0))) * output_weights.mT
    return [of_hidden, hidden.mT @ of_scores, inputs.mT @ of_scores]


def _whitening(standardised: np.ndarray) -> np.ndarray:
    """A matrix that makes the columns about uncorrelated. Many say nearly the same, which would slow the fit."""
    variances, directions = np.linalg.eigh(standardised.T @ standardised / len(standardised))
    return ((directions / np.sqrt(variances.clip(0) + WHITENING_FLOOR)) @ directions.T).astype(np.float32)


def fit_ensemble(
    pool: Pool,
    targets: np.ndarray,
    k: int,
    seed: int,
    *,
    gradient: ScoreGradient | None = None,
    learning_rate: float = LEARNING_RATE,
    max_steps: int = MAX_STEPS,
) -> Ensemble | None:
    """Fit all members at once by AdamW, each to the rows that `left_out_by` does not keep from it.

    Args:
        pool: The candidates of rows that the first stage and the sources have not seen.
        targets: The weight of each candidate that is a true label, and 0 for the others. Shape (rows, width).
        k: How many labels are shown.
        seed: Fixes the first weights and the batches.
        gradient: That of another loss than smooth Lk.
        learning_rate: The highest rate.
        max_steps: Few rows take fewer steps.

    Returns:
        The networks, or None if some member would have no row with a true candidate and a choice to make.
    """
    is_candidate, gradient = pool.ids >= 0, gradient or partial(ranked_gradient, k=k)
    is_useful = targets.any(axis=1) & ~pool.is_blind & (is_candidate.sum(axis=1) > k)
    own_rows = [np.flatnonzero(is_useful & (left_out_by(len(targets)) != member)) for member in range(MEMBERS)]
    if min(map(len, own_rows)) == 0:
        return None
    scale, columns = EvidenceScale.fit(pool.evidence[is_candidate]), pool.evidence.shape[2]
    standardised = scale.apply(pool.evidence)
    whitening = _whitening(standardised[is_candidate])
    inputs = np.dstack([standardised @ whitening, np.ones(is_candidate.shape, np.float32)])  # The ones give the bias.
    padding, targets = np.where(is_candidate, 0, -np.inf).astype(np.float32), targets.astype(np.float32)

    rng = np.random.default_rng(seed)
    # Column 0 is the first stage's score, so the networks start from its order.
    first_stage_alone = np.append(0.5 * np.linalg.inv(whitening)[:, 0], 0)
    starts = [
        rng.normal(0, 1 / columns**0.5, (MEMBERS, columns + 1, HIDDEN_UNITS)),
        rng.normal(0, 0.1 / HIDDEN_UNITS**0.5, (MEMBERS, HIDDEN_UNITS, 1)),
        np.tile(first_stage_alone[:, None], (MEMBERS, 1, 1)),
    ]
    weights = [start.astype(np.float32) for start in starts]
    means, squares = ([np.zeros_like(weight) for weight in weights] for _ in range(2))
    steps = min(max_steps, WARMUP_STEPS + MAX_EPOCHS * len(own_rows[0]) // ROWS_PER_STEP)
    decay = min(MOST_DECAY, ROWS_OF_PRIOR / len(targets))
    for step in range(1, steps + 1):
        rows = np.concatenate([own[rng.integers(len(own), size=ROWS_PER_STEP)] for own in own_rows])

        def score_gradient(scores: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
            return gradient(scores.reshape(len(rows), -1) + padding[rows], targets[rows])

        gradients = weight_gradients(inputs[rows].reshape(MEMBERS, -1, columns + 1), weights, score_gradient)
        rate = learning_rate * min(step / WARMUP_STEPS, 1 - (step - 1) / steps)
        for weight, change, mean, square in zip(weights, gradients, means, squares, strict=True):
            mean += 0.1 * (change - mean)
            square += 0.01 * (change * change - square)
            weight -= rate * (decay * weight + mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-6))
    hidden, output, linear = weights
    return Ensemble(scale, whitening @ hidden[:, :-1], hidden[:, -1:].copy(), output, whitening @ linear[:, :-1])
