"""Surrogates: functions of scores that know nothing of training."""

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
