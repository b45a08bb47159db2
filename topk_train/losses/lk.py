"""Lk (eq. 11 of the paper) and ranked Lk."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule
from topk_train.losses.surrogate import Solution, Surrogate, Targets, checked_k, fenchel_young
from topk_train.losses.thresholds import simplex_threshold
from topk_train.losses.view import ScoreView


class Lk(Surrogate):
    """max over m of {σ_m(u)/m + Σ_j w_j (1 - j/m)₊} - u_y, with σ_m the sum of the m best scores.

    By default w is 1 at j = k, which is the paper's loss. `rank_weights` gives w_1 … w_k, up to a factor; the loss is
    then consistent for top-j at every j with w_j > 0. The subgradient is uniform on the best m labels, less e_y.

    For m ≥ k the bracket is 1 + (σ_m - Σ j w_j)/m, whose maximum is 1 + τ for the simplex threshold τ of that radius.
    Smaller m are tried one by one; for the paper's loss m = 1 beats the others.
    """

    k: int

    def __init__(self, k: int, rank_weights: Sequence[float] | None = None) -> None:
        self.k = checked_k(k)
        self.name = "lk" if rank_weights is None else "lk_ranked"
        self.rank_weights = None if rank_weights is None else _normalised(rank_weights, self.k)
        ranks = dict(enumerate(self.rank_weights, 1)) if self.rank_weights else {self.k: 1.0}
        self.radius = sum(j * weight for j, weight in ranks.items())
        small_sets = range(1, self.k + 1 if self.rank_weights else 2)
        self.bonuses = [sum(weight * max(0, 1 - j / m) for j, weight in ranks.items()) for m in small_sets]

    def keep(self, capacity: int) -> CandidateRule:
        return CandidateRule(max(capacity, self.k + 1), self.radius, 1.0)

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        best, best_ids = (view.subset or view).top(len(self.bonuses))
        sizes = torch.arange(1, len(self.bonuses) + 1, device=best.device)
        small_value, last = (best.cumsum(dim=1) / sizes + best.new_tensor(self.bonuses)).max(dim=1, keepdim=True)
        small_floor = small_value[:, 0] - 1
        floor = simplex_threshold(view, self.radius, at_least=small_floor)
        is_wide = (floor > small_floor)[:, None]

        # The chosen set is all that lies above a level, and the ties at that level up to an id.
        level = torch.where(is_wide, floor[:, None], best.gather(1, last))
        last_id = best_ids.gather(1, last).masked_fill(is_wide, -1)
        share = 1 / torch.where(is_wide, view.tail(floor)[1][:, None], last + 1)

        def predict(scores: Tensor, ids: Tensor) -> Tensor:
            return ((scores > level) | ((scores == level) & (ids <= last_id))) * share

        return fenchel_young(1 + floor, predict, truth, true_scores, floor)


def ranked_lk(k: int, top1_weight: float = 0.5, rank_weights: Sequence[float] | None = None) -> Lk:
    """Ranked Lk with the given weights, or else with `top1_weight` on top-1 and the rest on top-k."""
    if rank_weights is None:
        if not 0 <= top1_weight <= 1:
            raise UserError(f"top1_weight must be in [0, 1], got {top1_weight}")
        rank_weights = [top1_weight * (j == 1) + (1 - top1_weight) * (j == k) for j in range(1, checked_k(k) + 1)]
    return Lk(k, rank_weights)


def _normalised(rank_weights: Sequence[float], k: int) -> list[float]:
    weights = [float(weight) for weight in rank_weights]
    if len(weights) != k or not all(0 <= weight < math.inf for weight in weights) or sum(weights) == 0:
        raise UserError(f"rank_weights must be k={k} finite weights, none negative and not all 0; got {weights}")
    return [weight / sum(weights) for weight in weights]
