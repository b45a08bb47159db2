"""The top-k hinge losses L2, L3 and L4 (eqs. 5, 8 and 9 of the paper). None is consistent for every distribution."""

from abc import abstractmethod

import torch
from torch import Tensor

from topk_train.kernels.candidates import CandidateRule
from topk_train.losses.surrogate import Solution, Surrogate, Targets, checked_k
from topk_train.losses.view import ScoreView


class _TopKHinge(Surrogate):
    """A loss that averages k margins 1 + u_i - u_y, taken from the k + 1 best scores, for each true label y."""

    k: int
    true_label_is_ranked = True  # Whether y itself can be one of the k largest, with a margin of 0.

    def __init__(self, k: int) -> None:
        self.k = checked_k(k)

    def keep(self, capacity: int) -> CandidateRule:
        return CandidateRule(self.k + 1)

    @abstractmethod
    def is_active(self, margins: Tensor) -> Tensor:
        """Return which margins add to the loss. `margins` is (rows, true labels, k + 1), with 0 for unused ones."""

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        best, best_ids = view.top(self.k + 1)
        # A row with at most k unmasked labels gets a smaller k, as its loss would otherwise be 0.
        k = ((best != -torch.inf).sum(dim=1) - 1).clamp(min=0)[:, None, None]
        positions = torch.arange(self.k + 1, device=best.device)
        is_truth = best_ids[:, None, :] == truth.ids[:, :, None]
        margins = 1 + (best[:, None, :] - true_scores[:, :, None])

        # The last of the k + 1 best scores counts only when it takes the true label's place among the first k.
        counts_last = is_truth.any(dim=2, keepdim=True)
        if self.true_label_is_ranked:
            counts_last = counts_last & (margins > 0)
        is_rival = ((positions < k) | ((positions == k) & counts_last)) & ~is_truth
        margins = margins.where(is_rival, 0)
        margin_weights = (is_rival & self.is_active(margins)) * (truth.weights[:, :, None] / k.clamp(min=1))
        rival_gradient = margin_weights.sum(dim=1)

        def gradient(_: Tensor, ids: Tensor) -> Tensor:
            return ((ids[:, :, None] == best_ids[:, None, :]) * rival_gradient[:, None, :]).sum(dim=2)

        return Solution((margin_weights * margins).sum(dim=(1, 2)), -margin_weights.sum(dim=2), gradient)


class L2(_TopKHinge):
    """The top-k hinge (1 - u_y + mean of the k largest of u - e_y)₊. `l2_hinge_loss` is its functional form."""

    name = "l2"

    def is_active(self, margins: Tensor) -> Tensor:
        return margins.sum(dim=2, keepdim=True) > 0


class L3(_TopKHinge):
    """The mean of (1 - u_y + v)₊ over the k largest entries v of u - e_y. `l3_hinge_loss` is its functional form."""

    name = "l3"

    def is_active(self, margins: Tensor) -> Tensor:
        return margins > 0


class L4(L2):
    """The top-k hinge (1 - u_y + mean of the k largest of u without y)₊. `l4_hinge_loss` is its functional form."""

    name = "l4"
    true_label_is_ranked = False
