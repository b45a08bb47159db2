"""Cross-entropy and one-against-all binary cross-entropy. Every score counts in both."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from topk_train.losses.surrogate import Solution, Surrogate, Targets, fenchel_young
from topk_train.losses.view import ScoreView


class CrossEntropy(Surrogate):
    """logsumexp(u) - u_y."""

    name = "cross_entropy"

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        partition = view.total(lambda scores: scores.exp().sum(dim=1))
        share = partition.reciprocal().to(view.dtype)[:, None]
        return fenchel_young(partition.log(), lambda scores, _: scores.exp().mul_(share), truth, true_scores)


class BinaryCrossEntropy(Surrogate):
    """The sum over all labels of the logistic loss, with the row's true labels as the positives.

    A label's weight up to 1 is a soft target; beyond 1 it weighs the positive term. `offset` is added to every score:
    at the log-odds of an average label, it spares a model from first learning that nearly all labels are false.
    """

    name = "bce"
    shift_invariant = False
    per_label = False

    def __init__(self, offset: float = 0.0) -> None:
        self.offset = offset

    def solve(self, view: ScoreView, truth: Targets, true_scores: Tensor) -> Solution:
        as_negatives = view.total(lambda scores: -logsigmoid(-self.offset - scores).sum(dim=1))
        positive, not_negative, logits = truth.weights, truth.weights.clamp(max=1), true_scores + self.offset
        correction = not_negative * logsigmoid(-logits) - positive * logsigmoid(logits)
        truth_gradient = -not_negative * logits.sigmoid() - positive * (-logits).sigmoid()
        loss = as_negatives + correction.sum(dim=1)
        return Solution(loss, truth_gradient, lambda scores, _: (scores + self.offset).sigmoid_())
