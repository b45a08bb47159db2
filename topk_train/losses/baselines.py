"""Cross-entropy and one-against-all binary cross-entropy. Every score counts in both."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from topk_train.losses.surrogate import Solution, Surrogate, Truth, fenchel_young
from topk_train.losses.view import ScoreView


class CrossEntropy(Surrogate):
    """logsumexp(u) - u_y."""

    name = "cross_entropy"

    def solve(self, view: ScoreView, truth: Truth, true_scores: Tensor) -> Solution:
        partition = view.total(lambda scores: scores.exp().sum(dim=1))
        share = partition.reciprocal().to(view.dtype)[:, None]
        return fenchel_young(partition.log(), lambda scores, _: scores.exp().mul_(share), truth, true_scores)


class BinaryCrossEntropy(Surrogate):
    """The sum over all labels of the logistic loss, with the row's true labels as the positives.

    A label's weight up to 1 is a soft target; beyond 1 it weighs the positive term.
    """

    name = "bce"
    shift_invariant = False
    per_label = False

    def solve(self, view: ScoreView, truth: Truth, true_scores: Tensor) -> Solution:
        as_negatives = view.total(lambda scores: -logsigmoid(-scores).sum(dim=1))
        positive, not_negative = truth.weights, truth.weights.clamp(max=1)
        correction = not_negative * logsigmoid(-true_scores) - positive * logsigmoid(true_scores)
        truth_gradient = -not_negative * true_scores.sigmoid() - positive * (-true_scores).sigmoid()
        return Solution(as_negatives + correction.sum(dim=1), truth_gradient, lambda scores, _: scores.sigmoid())
