"""What a surrogate must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule
from topk_train.losses.view import ScoreView


class Targets(NamedTuple):
    """Each row's true labels. A row's loss is Σ weight · L(u, label)."""

    ids: Tensor  # (rows, most labels), padded with -1
    weights: Tensor  # float64, 0 at the padding


class Solution(NamedTuple):
    """A loss per row with its closed-form gradient, which is the sum of the two parts below."""

    loss: Tensor
    truth_gradient: Tensor  # With respect to the true labels' scores.
    gradient: Callable[[Tensor, Tensor], Tensor]  # With respect to a block of the view, from its scores and ids.
    floor: Tensor | None = None  # Scores at or under it play no part. None: `CandidateRule.size` scores always suffice.


class Surrogate(ABC):
    """Maps scores and true labels to a loss per row."""

    name: str
    k: int | None = None
    shift_invariant = True
    per_label = True  # Whether several true labels mean a sum of single-label losses, which can be averaged.

    def keep(self, capacity: int) -> CandidateRule | None:
        """The candidates that decide the loss, in a buffer of about `capacity`; None if every score counts."""
        return None

    @abstractmethod
    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        """`true_scores` is centred like the view, and 0 at the padding."""

    @property
    def is_sparse(self) -> bool:
        return self.keep(1) is not None

    def check_labels(self, num_labels: int) -> None:
        if self.k is not None and not self.k < num_labels:
            raise UserError(f"k must be less than the number of labels, {num_labels}; got k={self.k}")


def checked_k(k: object) -> int:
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
    """The loss Φ(u) - u_y, from Φ and its gradient p̂. It is linear in e_y, so one Φ serves all of a row's labels."""
    mass = truth.weights.sum(dim=1)
    loss = mass * conjugate - torch.linalg.vecdot(truth.weights, true_scores)
    return Solution(loss, -truth.weights, lambda u, ids: predict(u, ids).mul_(mass.to(u.dtype)[:, None]), floor)
