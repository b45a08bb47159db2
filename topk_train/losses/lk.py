"""The Lk loss (eq. 11 of the paper), and ranked Lk, which also rewards the order within the top k."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule, Candidates
from topk_train.losses.surrogate import Solution, SparseSolution, Surrogate, Targets, checked_k, fenchel_young
from topk_train.losses.thresholds import simplex_threshold
from topk_train.losses.view import ScoreView


class Lk(Surrogate):
    """The convex loss that is consistent for the top-k error. `lk_loss` is its functional form.

        loss = max over m of {σ_m(u)/m + Σ_j w_j (1 - j/m)₊} - u_y,  with σ_m the sum of the m best scores

    The subgradient is 1/m on each of the best m labels, minus e_y.

    For m ≥ k the bracket is 1 + (σ_m - Σ j w_j)/m. Its maximum is 1 + τ, where τ is the simplex threshold of radius
    Σ j w_j, so no sort is needed. Smaller m are tried one by one; for the paper's loss, m = 1 beats the others.

    Args:
        k: The number of labels shown.
        rank_weights: w_1 … w_k, up to a factor. The loss is consistent for top-j at every j with w_j > 0. By default
            only w_k is 1, which is the paper's loss.
    """

    k: int

    def __init__(self, k: int, rank_weights: Sequence[float] | None = None) -> None:
        self.k = checked_k(k)
        self.name = "lk" if rank_weights is None else "lk_ranked"
        self.rank_weights = None if rank_weights is None else _normalised(rank_weights, self.k)
        # Ranks of weight 0 are left out, which keeps the work below linear in k.
        weight_of_rank = {j: weight for j, weight in enumerate(self.rank_weights or (), 1) if weight} or {self.k: 1.0}
        self.radius = sum(j * weight for j, weight in weight_of_rank.items())
        small_sizes = range(1, self.k + 1 if self.rank_weights else 2)
        # These are the terms Σ_j w_j (1 - j/m)₊ of the set sizes m that are tried one by one.
        self.bonuses = [sum(weight * max(0, 1 - j / m) for j, weight in weight_of_rank.items()) for m in small_sizes]

    def keep(self, capacity: int) -> CandidateRule:
        return CandidateRule(max(capacity, self.k + 1), self.radius, 1.0)

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        best, best_ids = (view.subset or view).top(len(self.bonuses))
        sizes = torch.arange(1, len(self.bonuses) + 1, device=best.device)
        bonuses = torch.tensor(self.bonuses, dtype=best.dtype).to(best.device, non_blocking=True)
        brackets = best.cumsum(dim=1) / sizes + bonuses
        small_value, last_position = brackets.max(dim=1, keepdim=True)
        small_floor = small_value[:, 0] - 1
        floor = simplex_threshold(view, self.radius, at_least=small_floor)
        large_set_wins = (floor > small_floor)[:, None]

        # The best m labels are those above `level`, and those that tie at `level` with an id up to `last_id`.
        level = torch.where(large_set_wins, floor[:, None], best.gather(1, last_position))
        last_id = best_ids.gather(1, last_position).masked_fill(large_set_wins, -1)
        probability = 1 / torch.where(large_set_wins, view.tail(floor)[1][:, None], last_position + 1)

        def predict(scores: Tensor, ids: Tensor) -> Tensor:
            return ((scores > level) | ((scores == level) & (ids <= last_id))) * probability

        return fenchel_young(1 + floor, predict, truth, true_scores, floor)

    def solve_compiled(self, candidates: Candidates, truth: Targets, true_scores: Tensor) -> SparseSolution | None:
        if type(self).solve is not Lk.solve:  # A subclass has changed the loss.
            return None
        rows, width = candidates.scores.shape
        given = (part.contiguous() for part in (candidates.scores, candidates.cut, *truth, true_scores))
        scratch = np.empty((torch.get_num_threads(), len(self.bonuses) + 16), np.int64)  # No cache line is shared.
        results = np.empty(rows), np.empty((rows, width + truth.ids.shape[1])), np.empty(rows, bool)
        runtime.run("cpu_lk", "solve", *given, np.array(self.bonuses, float), float(self.radius), scratch, *results)
        return SparseSolution(*map(torch.from_numpy, results))


def ranked_lk(k: int, top1_weight: float = 0.5, rank_weights: Sequence[float] | None = None) -> Lk:
    """Build an `Lk` that rewards the order within the top k too.

    Args:
        k: The number of labels shown.
        top1_weight: The weight of top-1, from 0 to 1. Top-k gets the rest.
        rank_weights: Weights for all of top-1 … top-k, in place of `top1_weight`.

    >>> ranked_lk(k=3, top1_weight=0.25).rank_weights
    [0.25, 0.0, 0.75]
    """
    if rank_weights is None:
        if not 0 <= top1_weight <= 1:
            raise UserError(f"top1_weight must be in [0, 1], got {top1_weight}")
        rank_weights = [top1_weight * (j == 1) + (1 - top1_weight) * (j == k) for j in range(1, checked_k(k) + 1)]
    return Lk(k, rank_weights)


def _normalised(rank_weights: Sequence[float], k: int) -> list[float]:
    weights = [float(weight) for weight in rank_weights]
    if len(weights) != k or not all(0 <= weight < math.inf for weight in weights) or sum(weights) == 0:
        raise UserError(f"rank_weights must be k={k} finite weights, none negative and not all 0; got {weights}")
    total = sum(weights)
    return [weight / total for weight in weights]
