"""Fits the second stage's networks to the pools of held-out rows."""

import numpy as np
import torch

from topk_train.losses import EntropyLk, Surrogate, surrogate_loss
from topk_train.models.reranking.network import Ensemble, EvidenceScale
from topk_train.models.reranking.pool import Pool

MEMBERS = 3
HIDDEN_UNITS = 24
ROWS_PER_STEP = 32  # For each member.
MAX_STEPS, MAX_EPOCHS, WARMUP_STEPS = 200, 20, 10
LEARNING_RATE, WEIGHT_DECAY = 0.02, 0.2


def left_out_by(num_rows: int) -> np.ndarray:
    """For each row given to `fit_ensemble`, the member that is not fitted to it."""
    return np.arange(num_rows) % MEMBERS


def default_surrogate(k: int) -> Surrogate:
    """Smooth Lk. A pool is short, so its dense gradient costs nothing, and learns more from few rows."""
    return EntropyLk(k, smoothing=0.5)


@torch.enable_grad()
def fit_ensemble(
    pool: Pool, targets: np.ndarray, surrogate: Surrogate, seed: int, learning_rate: float = LEARNING_RATE
) -> Ensemble | None:
    """Fit all members at once, each to the rows that `left_out_by` does not keep from it.

    Args:
        pool: The candidates of rows that the first stage and the sources have not seen.
        targets: The weight of each candidate that is a true label, and 0 for the others. Shape (rows, width).
        surrogate: The loss over a row's pool.
        seed: Fixes the first weights and the batches.
        learning_rate: AdamW's highest rate.

    Returns:
        The networks, or None if some member would have no row with a true candidate and a choice to make.
    """
    is_candidate = pool.ids >= 0
    is_useful = targets.any(axis=1) & ~pool.is_blind & (is_candidate.sum(axis=1) > (surrogate.k or 1))
    own_rows = [np.flatnonzero(is_useful & (left_out_by(len(targets)) != member)) for member in range(MEMBERS)]
    if min(map(len, own_rows)) == 0:
        return None
    scale = EvidenceScale.fit(pool.evidence[is_candidate])
    inputs, is_padding = torch.from_numpy(scale.apply(pool.evidence)), torch.from_numpy(~is_candidate)
    weights = torch.from_numpy(targets.astype(np.float32))

    rng, columns = np.random.default_rng(seed), inputs.shape[2]
    starts = [
        rng.normal(0, 0.5 / columns**0.5, (MEMBERS, columns, HIDDEN_UNITS)),
        np.zeros((MEMBERS, 1, HIDDEN_UNITS)),
        rng.normal(0, 0.1 / HIDDEN_UNITS**0.5, (MEMBERS, HIDDEN_UNITS, 1)),
        # Column 0 is the first stage's score, so the networks start from its order.
        np.tile(0.5 * np.eye(columns, 1), (MEMBERS, 1, 1)),
    ]
    parameters = [torch.tensor(start, dtype=torch.float32, requires_grad=True) for start in starts]
    hidden_weights, hidden_bias, output_weights, linear_weights = parameters
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=WEIGHT_DECAY)

    steps = min(MAX_STEPS, WARMUP_STEPS + MAX_EPOCHS * len(own_rows[0]) // ROWS_PER_STEP)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / WARMUP_STEPS, 1 - step / steps)
        rows = torch.from_numpy(np.concatenate([rng.choice(own, ROWS_PER_STEP) for own in own_rows]))
        batch = inputs.index_select(0, rows).view(MEMBERS, -1, columns)
        hidden = torch.baddbmm(hidden_bias, batch, hidden_weights).relu_()
        scores = (hidden @ output_weights + batch @ linear_weights).view(len(rows), -1)
        loss = surrogate_loss(surrogate, scores.masked_fill(is_padding[rows], -torch.inf), weights[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return Ensemble(scale, *(parameter.detach().numpy() for parameter in parameters))
