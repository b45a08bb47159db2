"""The baseline losses: softmax cross-entropy and binary cross-entropy. Both depend on every label's score."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from topk_train.losses.surrogate import Solution, Surrogate, Targets, fenchel_young
from topk_train.losses.view import ScoreView


class CrossEntropy(Surrogate):
    """Softmax cross-entropy, logsumexp(u) - u_y. `cross_entropy_loss` is its functional form."""

    name = "cross_entropy"

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        partition = view.total(lambda scores: scores.exp().sum(dim=1))
        normaliser = partition.reciprocal().to(view.dtype)[:, None]
        return fenchel_young(partition.log(), lambda scores, _: scores.exp().mul_(normaliser), truth, true_scores)


class BinaryCrossEntropy(Surrogate):
    """The logistic loss summed over all labels, with the row's true labels as the positives.

    A target weight up to 1 is a soft target, and a larger one weighs the positive term.

    Args:
        offset: Added to every score. At the log-odds of an average label, it spares the model from first having to
            learn that nearly all labels are false.
    """

    name = "bce"
    shift_invariant = False
    per_label = False

    def __init__(self, offset: float = 0.0) -> None:
        self.offset = offset

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        # Count every label as a negative first, and then correct the terms of the few true labels.
        as_negatives = view.total(lambda scores: -logsigmoid(-self.offset - scores).sum(dim=1))
        positive, not_negative, logits = truth.weights, truth.weights.clamp(max=1), true_scores + self.offset
        correction = not_negative * logsigmoid(-logits) - positive * logsigmoid(logits)
        truth_gradient = -not_negative * logits.sigmoid() - positive * (-logits).sigmoid()
        loss = as_negatives + correction.sum(dim=1)
        return Solution(loss, truth_gradient, lambda scores, _: (scores + self.offset).sigmoid_())
