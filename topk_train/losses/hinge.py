"""The earlier top-k hinges L2, L3 and L4 (eqs. 5, 8 and 9 of the paper). None is consistent for every p."""

from abc import abstractmethod

import torch
from torch import Tensor

from topk_train.kernels.candidates import CandidateRule
from topk_train.losses.surrogate import Solution, Surrogate, Targets, checked_k
from topk_train.losses.view import ScoreView


class _TopKHinge(Surrogate):
    """A function of k margins 1 + u_i - u_y, taken from the k + 1 best scores, once for each true label."""

    k: int
    truth_competes = True  # Whether y itself takes one of the k places, with a margin of 0.

    def __init__(self, k: int) -> None:
        self.k = checked_k(k)

    def keep(self, capacity: int) -> CandidateRule:
        return CandidateRule(self.k + 1)

    @abstractmethod
    def is_active(self, margins: Tensor) -> Tensor:
        """Which of the (rows, true labels, k + 1) margins pass the positive part; unused ones are given as 0."""

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        best, best_ids = view.top(self.k + 1)
        # With at most k labels unmasked, k shrinks, or else the loss would be 0.
        k = ((best != -torch.inf).sum(dim=1) - 1).clamp(min=0)[:, None, None]
        places = torch.arange(self.k + 1, device=best.device)
        is_truth = best_ids[:, None, :] == truth.ids[:, :, None]
        margins = 1 + (best[:, None, :] - true_scores[:, :, None])

        # The last of the k + 1 counts only in place of the true label.
        counts_last = is_truth.any(dim=2, keepdim=True)
        if self.truth_competes:
            counts_last = counts_last & (margins > 0)
        is_rival = ((places < k) | ((places == k) & counts_last)) & ~is_truth
        margins = margins.where(is_rival, 0)
        shares = (is_rival & self.is_active(margins)) * (truth.weights[:, :, None] / k.clamp(min=1))
        rival_gradient = shares.sum(dim=1)

        def gradient(_: Tensor, ids: Tensor) -> Tensor:
            return ((ids[:, :, None] == best_ids[:, None, :]) * rival_gradient[:, None, :]).sum(dim=2)

        return Solution((shares * margins).sum(dim=(1, 2)), -shares.sum(dim=2), gradient)


class L2(_TopKHinge):
    """(1 - u_y + mean of the k largest of u - e_y)₊."""

    name = "l2"

    def is_active(self, margins: Tensor) -> Tensor:
        return margins.sum(dim=2, keepdim=True) > 0


class L3(_TopKHinge):
    """The mean over the k largest v of u - e_y of (1 - u_y + v)₊."""

    name = "l3"

    def is_active(self, margins: Tensor) -> Tensor:
        return margins > 0


class L4(L2):
    """(1 - u_y + mean of the k largest of u without y)₊."""

    name = "l4"
    truth_competes = False
