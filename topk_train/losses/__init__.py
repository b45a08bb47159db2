"""Top-k losses and their baselines, as plain functions of scores. They know nothing of training.

Start with `lk_loss`, or with `linear_lk_loss` when the scores of all labels would not fit in memory.

To read the insides, follow one call: `functional` checks the arguments, `sources` supplies the scores, `engine` finds
each row's candidates and hands them as a `view` to a `surrogate` such as `lk`, and `backward` applies the gradient
that the surrogate gave in closed form.

The formulas write u for a row's scores, y for its true label, e_y for the one-hot vector of y, and (x)₊ for max(x, 0).
"""

from topk_train.losses.baselines import BinaryCrossEntropy, CrossEntropy
from topk_train.losses.functional import (
    LkLoss,
    bce_loss,
    cross_entropy_loss,
    l2_hinge_loss,
    l3_hinge_loss,
    l4_hinge_loss,
    linear_lk_loss,
    linear_surrogate_loss,
    linear_topk,
    lk_loss,
    surrogate_loss,
)
from topk_train.losses.hinge import L2, L3, L4
from topk_train.losses.lk import Lk, ranked_lk
from topk_train.losses.smooth import EntropyLk, QuadraticLk
from topk_train.losses.surrogate import Surrogate

__all__ = [
    "L2",
    "L3",
    "L4",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "EntropyLk",
    "Lk",
    "LkLoss",
    "QuadraticLk",
    "Surrogate",
    "bce_loss",
    "cross_entropy_loss",
    "l2_hinge_loss",
    "l3_hinge_loss",
    "l4_hinge_loss",
    "linear_lk_loss",
    "linear_surrogate_loss",
    "linear_topk",
    "lk_loss",
    "ranked_lk",
    "surrogate_loss",
]
