"""The interface that every loss implements. A surrogate is a loss that is minimised in place of the top-k error."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule, Candidates
from topk_train.losses.view import ScoreView


class Targets(NamedTuple):
    """Each row's true labels with their weights. A row's loss is Σ weight · L(u, label).

    Attributes:
        ids: Label ids, shape (rows, most labels in a row), padded with -1.
        weights: float64 of the same shape, 0 at the padding.
    """

    ids: Tensor
    weights: Tensor


class Solution(NamedTuple):
    """Each row's loss with its gradient in closed form, which is the sum of `truth_gradient` and `gradient`.

    Attributes:
        loss: Shape (rows,).
        truth_gradient: The part that belongs to the true labels' scores, shaped like `Targets.ids`.
        gradient: Maps a block of the view, as (scores, ids), to the other part for that block.
        floor: Shape (rows,). Centred scores at or under it affect neither the loss nor the gradient. It is None if the
            best `CandidateRule.size` scores always suffice, or if every score counts.
    """

    loss: Tensor
    truth_gradient: Tensor
    gradient: Callable[[Tensor, Tensor], Tensor]
    floor: Tensor | None = None


class SparseSolution(NamedTuple):
    """A loss solved on each row's candidates. A row without true labels has the loss and the gradient 0.

    Attributes:
        loss: float64, shape (rows,).
        coefs: The gradient at the candidates and then at the true labels, float64.
        is_wide: For which rows a score that was dropped for lack of room may count. None if that cannot happen.
    """

    loss: Tensor
    coefs: Tensor
    is_wide: Tensor | None


class Surrogate(ABC):
    """The base class of the losses. A subclass implements `solve`, and also `keep` if its gradient is sparse.

    Attributes:
        name: The loss's name in configs and reports.
        k: The number of labels shown, or None if the loss does not depend on it.
        shift_invariant: Whether adding a constant to all of a row's scores leaves the loss as it is.
        per_label: Whether a row's loss is a sum of one loss for each true label, so that it can be averaged over them.
    """

    name: str
    k: int | None = None
    shift_invariant = True
    per_label = True

    def keep(self, capacity: int) -> CandidateRule | None:
        """Return the rule for the scores that decide the loss, about `capacity` at most; None if all scores count."""
        return None

    @property
    def warm_start(self) -> int:
        """How many best scores a loss with a dense gradient wants as the view's `subset`, for its thresholds."""
        return 0

    @abstractmethod
    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        """Compute each row's loss and gradient.

        Args:
            view: The scores. Reading them through its methods alone makes the loss work with every head and on shards.
            truth: The true labels.
            true_scores: Their scores, shaped like `truth.ids`, centred like the view, and 0 at the padding.
        """

    def solve_compiled(self, candidates: Candidates, truth: Targets, true_scores: Tensor) -> SparseSolution | None:
        """Solve on `candidates` in one CPU kernel, with the result of `solve`. None if the loss has no such kernel."""
        return None

    @property
    def is_sparse(self) -> bool:
        """Whether the gradient touches only a row's best scores and its true labels."""
        return self.keep(1) is not None

    def check_labels(self, num_labels: int) -> None:
        """Raise a `UserError` unless there are more than k labels."""
        if self.k is not None and not self.k < num_labels:
            raise UserError(f"k must be less than the number of labels, {num_labels}; got k={self.k}")


def checked_k(k: object) -> int:
    """Return `k` as an int, or raise a `UserError` unless it is a whole number of at least 1."""
    if isinstance(k, bool) or not hasattr(k, "__index__") or k.__index__() < 1:
        raise UserError(f"k must be a whole number of at least 1, got {k!r}")
    return k.__index__()


def fenchel_young(
    conjugate: Tensor,
    predict: Callable[[Tensor, Tensor], Tensor],
    truth: Targets,
    true_scores: Tensor,
    floor: Tensor | None = None,
) -> Solution:
    """Build the `Solution` of a loss of the form Φ(u) - u_y, whose gradient is ∇Φ(u) - e_y.

    Φ does not depend on y, so it is computed once for all of a row's true labels.

    Args:
        conjugate: Φ(u), shape (rows,).
        predict: Maps a block's (scores, ids) to ∇Φ for that block, in a new tensor.
        truth: The true labels.
        true_scores: Their centred scores.
        floor: See `Solution.floor`.
    """
    row_weight = truth.weights.sum(dim=1)
    loss = row_weight * conjugate - torch.linalg.vecdot(truth.weights, true_scores)
    return Solution(loss, -truth.weights, lambda u, ids: predict(u, ids).mul_(row_weight.to(u.dtype)[:, None]), floor)
