"""Two smooth forms of Lk, which add ε times an entropy H(p) inside the supremum of the paper's eq. 10.

With z = clip(u - t, 0, 1) the projection of u onto {0 ≤ z ≤ 1, Σ z = k}, and r = u - z, Lk is 1 + max(r) - u_y.
The smoothers soften that maximum. Both are convex, smooth and top-k consistent for every ε > 0.
"""

import math

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule
from topk_train.losses.surrogate import Solution, Surrogate, Targets, checked_k, fenchel_young
from topk_train.losses.thresholds import capped_threshold, simplex_threshold
from topk_train.losses.view import ScoreView

WARM_START_SCORES = 32  # EntropyLk first solves on the best k + this many scores, which saves passes over all.


def _residual(scores: Tensor, threshold: Tensor) -> Tensor:
    """Compute r = u - clip(u - t, 0, 1) for each row's threshold t, in a form that is also right for u = -inf."""
    return torch.maximum(torch.minimum(scores, threshold.to(scores.dtype)[:, None]), scores - 1)


class _SmoothedLk(Surrogate):
    k: int

    def __init__(self, k: int, smoothing: float = 1.0) -> None:
        if not 0 < smoothing < math.inf:
            raise UserError(f"smoothing must be finite and above 0, got {smoothing}")
        self.k, self.smoothing = checked_k(k), float(smoothing)


class EntropyLk(_SmoothedLk):
    """Lk smoothed with Shannon entropy: 1 + ε·logsumexp(r/ε) - u_y, with the dense gradient softmax(r/ε) - e_y.

    Args:
        k: The number of labels shown.
        smoothing: ε, above 0.
    """

    name = "lk_smooth"

    @property
    def warm_start(self) -> int:
        return self.k + WARM_START_SCORES

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        threshold = capped_threshold(view, self.k)
        largest = threshold.clamp(min=-1).to(view.dtype)[:, None]

        def exponentials(scores: Tensor) -> Tensor:
            return _residual(scores, threshold).sub_(largest).div_(self.smoothing).exp_()

        partition = view.total(lambda scores: exponentials(scores).sum(dim=1))
        conjugate = 1 + largest[:, 0] + self.smoothing * partition.log()
        normaliser = partition.reciprocal().to(view.dtype)[:, None]
        return fenchel_young(conjugate, lambda scores, _: exponentials(scores).mul_(normaliser), truth, true_scores)


class QuadraticLk(_SmoothedLk):
    """Lk smoothed with a quadratic: 1 + ⟨p̂, r⟩ + ε(1 - ‖p̂‖²)/2 - u_y, with the sparse gradient p̂ - e_y.

    Here p̂ = (r - s)₊/ε, and the floor s makes it sum to 1. Σ (r - s)₊ is the larger of Σ (u - s)₊ - k and
    Σ (u - 1 - s)₊, so s = max(τ(k + ε), τ(ε) - 1) for the simplex threshold τ. No score at or under s plays a part.

    Args:
        k: The number of labels shown.
        smoothing: ε, above 0.
    """

    name = "lk_sparse"

    def keep(self, capacity: int) -> CandidateRule:
        return CandidateRule(max(capacity, self.k + 1), self.k + self.smoothing, 1 + self.smoothing)

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        floor = simplex_threshold(view, self.k + self.smoothing, simplex_threshold(view, self.smoothing) - 1)
        threshold = capped_threshold(view, self.k)

        def predict(scores: Tensor, _: Tensor | None = None) -> Tensor:
            return _residual(scores, threshold).sub_(floor[:, None]).clamp_(min=0).div_(self.smoothing)

        squared_norm = view.total(lambda scores: predict(scores).square_().sum(dim=1))
        return fenchel_young(1 + floor + self.smoothing * (1 + squared_norm) / 2, predict, truth, true_scores, floor)
