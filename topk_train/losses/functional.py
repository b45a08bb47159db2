"""The losses as functions of scores, or of the hidden vectors and the weight whose product gives the scores.

`lk_loss` documents the arguments that all of them share.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.candidates import CandidateRule, best_first
from topk_train.losses.backward import LinearLoss, MatrixLoss
from topk_train.losses.baselines import BinaryCrossEntropy, CrossEntropy
from topk_train.losses.engine import evaluate
from topk_train.losses.hinge import L2, L3, L4
from topk_train.losses.lk import Lk
from topk_train.losses.outcome import Outcome
from topk_train.losses.smooth import EntropyLk, QuadraticLk
from topk_train.losses.sources import LinearSource, MatrixSource, ScoreSource
from topk_train.losses.surrogate import Surrogate, checked_k
from topk_train.losses.targets import to_truth

P = ParamSpec("P")
R = TypeVar("R")


def _never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Exclude a function from `torch.compile`, as its loops depend on the data, without importing the compiler."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def _reduced_loss(
    surrogate: Surrogate,
    source: ScoreSource,
    attach_to_graph: Callable[[Outcome], Tensor],
    batch_shape: torch.Size,
    target: Tensor,
    reduction: str = "mean",
    *,
    label_reduction: str = "mean",
    row_weights: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Check the options, evaluate the loss, connect it to the autograd graph, and reduce it over the rows."""
    if reduction not in ("mean", "sum", "none"):
        raise UserError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if label_reduction not in ("mean", "sum"):
        raise UserError(f"label_reduction must be 'mean' or 'sum', got {label_reduction!r}")
    if row_weights is not None and row_weights.shape != batch_shape:
        raise UserError(f"row_weights must have shape {tuple(batch_shape)}, got {tuple(row_weights.shape)}")
    surrogate.check_labels(source.width)
    truth = to_truth(target, batch_shape, source.width, ignore_index, surrogate.per_label and label_reduction == "mean")
    with torch.no_grad(), torch.autocast(target.device.type, enabled=False):
        outcome = evaluate(surrogate, source, truth)
    if (is_masked := (outcome.true_scores == -torch.inf).any(dim=1)).any():
        raise UserError(f"row {int(is_masked.nonzero()[0])} has a true label that is masked: its score is -inf")

    weights = (truth.ids >= 0).any(dim=1).to(source.dtype)
    if row_weights is not None:
        weights = weights * row_weights.reshape(-1).to(source.dtype)
    losses = attach_to_graph(outcome) * weights
    if reduction == "none":
        return losses.reshape(batch_shape)
    total = weights.sum()
    return losses.sum() if reduction == "sum" else losses.sum() / total.where(total != 0, 1)


@_never_compiled
def surrogate_loss(
    surrogate: Surrogate, scores: Tensor, target: Tensor, reduction: str = "mean", **options: Any
) -> Tensor:
    """Apply any `Surrogate` to a tensor of scores. The other arguments are those of `lk_loss`.

    >>> surrogate_loss(Lk(k=2), torch.tensor([[1.0, 0.8, 0.7, 0.5, -1.0]]), torch.tensor([3]))
    tensor(0.7500)
    """
    if not scores.is_floating_point() or not scores.ndim or not scores.shape[-1]:
        raise UserError(f"scores must be floats with labels on the last axis, got {scores.dtype} {tuple(scores.shape)}")
    flat = scores.reshape(-1, scores.shape[-1])
    source = MatrixSource(flat.detach())
    attach_to_graph = partial(MatrixLoss.apply, flat, source)
    return _reduced_loss(surrogate, source, attach_to_graph, scores.shape[:-1], target, reduction, **options)


def _flat_hidden(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Check the factors of a linear layer, and return `hidden` with shape (rows, dim)."""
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


@_never_compiled
def linear_surrogate_loss(
    surrogate: Surrogate,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    sparse_grad: bool = False,
    **options: Any,
) -> Tensor:
    """Apply any `Surrogate` to the scores hidden · weightᵀ + bias, exactly, without storing those scores.

    The other arguments are those of `linear_lk_loss`.

    >>> linear_surrogate_loss(CrossEntropy(), torch.ones(1, 3), torch.zeros(2, 3), torch.tensor([0]))
    tensor(0.6931)
    """
    flat = _flat_hidden(hidden, weight, bias)
    source = LinearSource(flat, weight, bias)

    def attach_to_graph(outcome: Outcome) -> Tensor:
        return LinearLoss.apply(flat, weight, bias, source, outcome, sparse_grad)

    return _reduced_loss(surrogate, source, attach_to_graph, hidden.shape[:-1], target, **options)


def lk_surrogate(
    k: int, smoothing: float = 0.0, smoother: str = "quadratic", rank_weights: Sequence[float] | None = None
) -> Surrogate:
    """Build the `Surrogate` that these arguments of `lk_loss` describe."""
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
    """Compute the Lk loss, which is convex and consistent for the top-k error.

        Lk = max over m of {(sum of the m best scores)/m + (1 - k/m)₊} - (score of the true label)

    This is eq. 11 of Finocchiaro et al. (ICML 2022), computed in one pass and without a sort. Its gradient touches only
    the labels near the top. Ties go to the lowest label id.

    Args:
        scores: Raw scores, shape (..., labels). A score of -inf removes its label.
        target: One label id a row, shape (...); or several, shape (..., most), padded with `ignore_index`; or a bool
            mask or float weights over all labels, shape (..., labels).
        k: The number of labels shown, 1 <= k < labels.
        smoothing: Above 0, makes the loss smooth.
        smoother: "quadratic" keeps the smooth loss's gradient sparse, and "entropy" makes it dense.
        reduction: "mean" (over the rows that have a true label, weighted by `row_weights`), "sum" or "none".
        rank_weights: k weights for top-1 … top-k, so that the order within the top k counts too.
        **options: `label_reduction` is "mean" over a row's true labels (the default, for recall@k) or "sum" (for
            precision@k). `row_weights`, shape (...), multiplies each row's loss. `ignore_index` is -100 by default.

    Returns:
        A scalar, or shape (...) with `reduction="none"`. It is float32, or float64 for float64 scores.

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
    """Compute `lk_loss(hidden @ weight.T + bias, ...)` exactly, without storing a rows × labels tensor.

    Args:
        hidden: The encoder's output, shape (..., dim).
        weight: The label vectors, shape (labels, dim).
        target: The true labels. It and the arguments not listed here are those of `lk_loss`.
        bias: Shape (labels,).
        sparse_grad: Give `weight` and `bias` sparse gradients, which hold only the labels that the loss touches.

    >>> weight = torch.tensor([[1.0], [0.8], [0.7], [0.5], [-1.0]], requires_grad=True)
    >>> loss = linear_lk_loss(torch.ones(1, 1), weight, torch.tensor([3]), k=2, sparse_grad=True)
    >>> loss.backward()
    >>> round(loss.item(), 4), weight.grad.coalesce().indices().tolist()
    (0.75, [[0, 1, 2, 3]])
    """
    surrogate = lk_surrogate(k, smoothing, smoother, rank_weights)
    return linear_surrogate_loss(surrogate, hidden, weight, target, bias, sparse_grad, **options)


@_never_compiled
def linear_topk(hidden: Tensor, weight: Tensor, k: int = 5, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Find the k best scores of hidden · weightᵀ + bias, without storing a rows × labels tensor.

    Args:
        hidden: Shape (..., dim).
        weight: Shape (labels, dim).
        k: At most the number of labels.
        bias: Shape (labels,). An entry of -inf removes its label.

    Returns:
        The scores and the label ids, both of shape (..., k), best first and without a gradient. If fewer than k labels
        remain, the rest is -inf with id -1.

    >>> linear_topk(torch.tensor([1.0, 2.0]), torch.tensor([[0.0, 1.0], [3.0, 0.0], [2.0, 0.0]]), k=2)
    (tensor([3., 2.]), tensor([1, 0]))
    """
    flat = _flat_hidden(hidden, weight, bias)
    if (k := checked_k(k)) > len(weight):
        raise UserError(f"k must be at most the number of labels, {len(weight)}; got k={k}")
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        candidates = LinearSource(flat, weight, bias).candidates(CandidateRule(k))
    if (is_nan := candidates.scores.isnan().any(dim=1)).any():
        raise UserError(f"row {int(is_nan.nonzero()[0])} has a NaN score, which cannot be ranked")
    scores, ids = best_first(candidates.scores, candidates.ids, k)
    return scores.reshape(*hidden.shape[:-1], k), ids.reshape(*hidden.shape[:-1], k)


def l2_hinge_loss(scores: Tensor, target: Tensor, k: int = 5, reduction: str = "mean", **options: Any) -> Tensor:
    """Compute the top-k hinge L2 (eq. 5 of the paper), which is convex but not top-k consistent.

    L2 = (1 - u_y + mean of the k largest of u - e_y)₊. The arguments are those of `lk_loss`.

    >>> l2_hinge_loss(torch.tensor([[3.0, 2.0, 0.0]]), torch.tensor([1]), k=2)
    tensor(1.)
    """
    return surrogate_loss(L2(k), scores, target, reduction, **options)


def l3_hinge_loss(scores: Tensor, target: Tensor, k: int = 5, reduction: str = "mean", **options: Any) -> Tensor:
    """Compute the top-k hinge L3 (eq. 8 of the paper), which is convex but not top-k consistent.

    L3 is the mean of (1 - u_y + v)₊ over the k largest entries v of u - e_y. The arguments are those of `lk_loss`.

    >>> l3_hinge_loss(torch.tensor([[3.0, 2.0, 0.0]]), torch.tensor([1]), k=2)
    tensor(1.)
    """
    return surrogate_loss(L3(k), scores, target, reduction, **options)


def l4_hinge_loss(scores: Tensor, target: Tensor, k: int = 5, reduction: str = "mean", **options: Any) -> Tensor:
    """Compute the top-k hinge L4 (eq. 9 of the paper), which is convex but not top-k consistent.

    L4 = (1 - u_y + mean of the k largest of u without y)₊. The arguments are those of `lk_loss`.

    >>> l4_hinge_loss(torch.tensor([[3.0, 2.0, 0.0]]), torch.tensor([1]), k=2)
    tensor(0.5000)
    """
    return surrogate_loss(L4(k), scores, target, reduction, **options)


def cross_entropy_loss(scores: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """Compute softmax cross-entropy, logsumexp(u) - u_y. The arguments are those of `lk_loss`.

    >>> cross_entropy_loss(torch.zeros(1, 2), torch.tensor([0]))
    tensor(0.6931)
    """
    return surrogate_loss(CrossEntropy(), scores, target, reduction, **options)


def bce_loss(scores: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """Compute the logistic loss summed over all labels, with all of a row's true labels as positives at once.

    The arguments are those of `lk_loss`.

    >>> bce_loss(torch.zeros(1, 3), torch.tensor([[0, 2]]))
    tensor(2.0794)
    """
    return surrogate_loss(BinaryCrossEntropy(), scores, target, reduction, **options)


class LkLoss(torch.nn.Module):
    """`lk_loss` as a module, with the same arguments. It holds no tensors, so it works on any device and dtype.

    >>> criterion = LkLoss(k=2)
    >>> criterion(torch.tensor([[1.0, 0.8, 0.7, 0.5, -1.0]]), torch.tensor([3]))
    tensor(0.7500)
    """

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
        """Compute the loss of `scores`, shape (..., labels), for `target` in any form that `lk_loss` takes."""
        options: dict[str, Any] = {**self.options, "row_weights": row_weights}
        return surrogate_loss(self.surrogate, scores, target, **options)
