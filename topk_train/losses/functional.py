"""The losses as functions of scores, or of the two factors of the scores.

Labels are the last axis, after any batch axes. A score of -inf removes its label. The keywords that all share:

    target: per row an id, or several ids padded with `ignore_index`, or a bool mask or float weights over the labels.
    reduction: "mean" (over the rows that have a true label, weighted by `row_weights`), "sum" or "none".
    label_reduction: "mean" over a row's true labels aims at recall@k, "sum" at precision@k.
    row_weights: a factor for each row's loss.

The result is float32, or float64 for float64 input. Ties go to the lowest label id.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule, best_first
from topk_train.losses.backward import LinearLoss, MatrixLoss
from topk_train.losses.baselines import BinaryCrossEntropy, CrossEntropy
from topk_train.losses.engine import Outcome, evaluate
from topk_train.losses.hinge import L2, L3, L4
from topk_train.losses.lk import Lk
from topk_train.losses.smooth import EntropyLk, QuadraticLk
from topk_train.losses.sources import LinearSource, MatrixSource, ScoreSource
from topk_train.losses.surrogate import Surrogate, checked_k
from topk_train.losses.targets import to_truth

P = ParamSpec("P")
R = TypeVar("R")


def _eager(function: Callable[P, R]) -> Callable[P, R]:
    """Keep `torch.compile` out of loops that depend on the data, without importing it for those who do not use it."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def _reduced_loss(
    surrogate: Surrogate,
    source: ScoreSource,
    attach: Callable[[Outcome], Tensor],
    batch: torch.Size,
    target: Tensor,
    reduction: str = "mean",
    *,
    label_reduction: str = "mean",
    row_weights: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise UserError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if label_reduction not in ("mean", "sum"):
        raise UserError(f"label_reduction must be 'mean' or 'sum', got {label_reduction!r}")
    if row_weights is not None and row_weights.shape != batch:
        raise UserError(f"row_weights must have shape {tuple(batch)}, got {tuple(row_weights.shape)}")
    surrogate.check_labels(source.width)
    truth = to_truth(target, batch, source.width, ignore_index, surrogate.per_label and label_reduction == "mean")
    with torch.no_grad(), torch.autocast(target.device.type, enabled=False):
        outcome = evaluate(surrogate, source, truth)
    if (is_masked := (outcome.true_scores == -torch.inf).any(dim=1)).any():
        raise UserError(f"row {int(is_masked.nonzero()[0])} has a true label that is masked: its score is -inf")

    weights = (truth.ids >= 0).any(dim=1).to(source.dtype)
    if row_weights is not None:
        weights = weights * row_weights.reshape(-1).to(source.dtype)
    losses = attach(outcome) * weights
    if reduction == "none":
        return losses.reshape(batch)
    total = weights.sum()
    return losses.sum() if reduction == "sum" else losses.sum() / total.where(total != 0, 1)


@_eager
def surrogate_loss(
    surrogate: Surrogate, scores: Tensor, target: Tensor, reduction: str = "mean", **options: Any
) -> Tensor:
    """Any surrogate on a tensor of scores."""
    if not scores.is_floating_point() or not scores.ndim or not scores.shape[-1]:
        raise UserError(f"scores must be floats with labels on the last axis, got {scores.dtype} {tuple(scores.shape)}")
    flat = scores.reshape(-1, scores.shape[-1])
    source = MatrixSource(flat.detach())

    def attach(outcome: Outcome) -> Tensor:
        return MatrixLoss.apply(flat, source, outcome)

    return _reduced_loss(surrogate, source, attach, scores.shape[:-1], target, reduction, **options)


def _flat_hidden(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (hidden.is_floating_point() and weight.is_floating_point()):
        raise UserError(f"hidden and weight must be floats, got {hidden.dtype} and {weight.dtype}")
    if weight.ndim != 2 or not hidden.ndim or hidden.shape[-1] != weight.shape[1]:
        raise UserError(
            f"hidden must have shape (..., dim) and weight (labels, dim); got {tuple(hidden.shape)} and "
            f"{tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UserError(f"bias must have shape ({len(weight)},), got {tuple(bias.shape)}")
    return hidden.reshape(-1, hidden.shape[-1])


@_eager
def linear_surrogate_loss(
    surrogate: Surrogate,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    sparse_grad: bool = False,
    **options: Any,
) -> Tensor:
    """Any surrogate on hidden · weightᵀ + bias, exactly, without building those scores."""
    flat = _flat_hidden(hidden, weight, bias)
    source = LinearSource(flat, weight, bias)

    def attach(outcome: Outcome) -> Tensor:
        return LinearLoss.apply(flat, weight, bias, source, outcome, sparse_grad)

    return _reduced_loss(surrogate, source, attach, hidden.shape[:-1], target, **options)


def lk_surrogate(
    k: int, smoothing: float = 0.0, smoother: str = "quadratic", rank_weights: Sequence[float] | None = None
) -> Surrogate:
    if smoother not in ("quadratic", "entropy"):
        raise UserError(f"smoother must be 'quadratic' or 'entropy', got {smoother!r}")
    if smoothing == 0:
        return Lk(k, rank_weights)
    if rank_weights is not None:
        raise UserError("ranked Lk has no smooth form: give rank_weights or smoothing, not both")
    return (QuadraticLk if smoother == "quadratic" else EntropyLk)(k, smoothing)


def lk_loss(
    scores: Tensor,
    target: Tensor,
    k: int = 5,
    smoothing: float = 0.0,
    smoother: str = "quadratic",
    reduction: str = "mean",
    *,
    rank_weights: Sequence[float] | None = None,
    **options: Any,
) -> Tensor:
    """The convex, top-k consistent loss of Finocchiaro et al. (ICML 2022, eq. 11), in one pass and without a sort.

        Lk = max over m of {(sum of the m best scores)/m + (1 - k/m)₊} - u_y

    `smoothing` > 0 makes it smooth: the "quadratic" smoother keeps the gradient sparse, "entropy" makes it dense.
    `rank_weights` weighs top-1 … top-k, so that the order within the top k counts too.

    >>> lk_loss(torch.tensor([[1.0, 0.8, 0.7, 0.5, -1.0]]), torch.tensor([3]), k=2)
    tensor(0.7500)
    """
    return surrogate_loss(lk_surrogate(k, smoothing, smoother, rank_weights), scores, target, reduction, **options)


def linear_lk_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    k: int = 5,
    bias: Tensor | None = None,
    sparse_grad: bool = False,
    *,
    smoothing: float = 0.0,
    smoother: str = "quadratic",
    rank_weights: Sequence[float] | None = None,
    **options: Any,
) -> Tensor:
    """`lk_loss(hidden @ weight.T + bias, ...)` with no batch × labels tensor.

    With `sparse_grad`, the gradients of `weight` and `bias` are sparse tensors of the rows in the support.
    """
    surrogate = lk_surrogate(k, smoothing, smoother, rank_weights)
    return linear_surrogate_loss(surrogate, hidden, weight, target, bias, sparse_grad, **options)


@_eager
def linear_topk(hidden: Tensor, weight: Tensor, k: int = 5, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The k best of hidden · weightᵀ + bias as (scores, ids), best first, with no batch × labels tensor.

    Where masks leave fewer than k labels, the rest is -inf with id -1. The result carries no gradient.

    >>> linear_topk(torch.tensor([1.0, 2.0]), torch.tensor([[0.0, 1.0], [3.0, 0.0], [2.0, 0.0]]), k=2)
    (tensor([3., 2.]), tensor([1, 0]))
    """
    flat = _flat_hidden(hidden, weight, bias)
    if (k := checked_k(k)) > len(weight):
        raise UserError(f"k must be at most the number of labels, {len(weight)}; got k={k}")
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        found = LinearSource(flat, weight, bias).candidates(CandidateRule(k))
    if (is_nan := found.scores.isnan().any(dim=1)).any():
        raise UserError(f"row {int(is_nan.nonzero()[0])} has a NaN score, which cannot be ranked")
    scores, ids = best_first(found.scores, found.ids, k)
    return scores.reshape(*hidden.shape[:-1], k), ids.reshape(*hidden.shape[:-1], k)


def l2_hinge_loss(scores: Tensor, target: Tensor, k: int = 5, reduction: str = "mean", **options: Any) -> Tensor:
    """(1 - u_y + mean of the k largest of u - e_y)₊: eq. 5 of the paper. Convex, and not top-k consistent."""
    return surrogate_loss(L2(k), scores, target, reduction, **options)


def l3_hinge_loss(scores: Tensor, target: Tensor, k: int = 5, reduction: str = "mean", **options: Any) -> Tensor:
    """The mean of (1 - u_y + v)₊ over the k largest v of u - e_y: eq. 8. Convex, and not top-k consistent."""
    return surrogate_loss(L3(k), scores, target, reduction, **options)


def l4_hinge_loss(scores: Tensor, target: Tensor, k: int = 5, reduction: str = "mean", **options: Any) -> Tensor:
    """(1 - u_y + mean of the k largest of u without y)₊: eq. 9. Convex, and not top-k consistent."""
    return surrogate_loss(L4(k), scores, target, reduction, **options)


def cross_entropy_loss(scores: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """logsumexp(u) - u_y."""
    return surrogate_loss(CrossEntropy(), scores, target, reduction, **options)


def bce_loss(scores: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """The logistic loss summed over all labels, with all of a row's true labels as positives at once."""
    return surrogate_loss(BinaryCrossEntropy(), scores, target, reduction, **options)


class LkLoss(torch.nn.Module):
    """`lk_loss` as a module; it holds no tensor, so it follows its input's device and type."""

    def __init__(
        self,
        k: int = 5,
        smoothing: float = 0.0,
        smoother: str = "quadratic",
        reduction: str = "mean",
        *,
        rank_weights: Sequence[float] | None = None,
        label_reduction: str = "mean",
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.surrogate = lk_surrogate(k, smoothing, smoother, rank_weights)
        self.options = {"reduction": reduction, "label_reduction": label_reduction, "ignore_index": ignore_index}

    def forward(self, scores: Tensor, target: Tensor, row_weights: Tensor | None = None) -> Tensor:
        options: dict[str, Any] = {**self.options, "row_weights": row_weights}
        return surrogate_loss(self.surrogate, scores, target, **options)
