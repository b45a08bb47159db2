"""The analysis of Finocchiaro, Frongillo, Goodwill and Thilagar (ICML 2022), in NumPy. See docs/research/theory.md.

The functions share these arguments. Labels are always the last axis, and the other axes broadcast.

    name    The loss: "l2", "l3", "l4" or "lk". Some functions take every name in `arguments.LOSSES`.
    scores  A score for each label, shape (..., n).
    p       A distribution over the labels, shape (..., n).
    k       The number of labels shown, 1 <= k < n.
    report  A discrete prediction, as an integer level for each label; see `discrete`.
"""

from typing import TYPE_CHECKING, Any

from topk_train.theory.discrete import discrete_loss, embed, reports
from topk_train.theory.links import calibrated_link
from topk_train.theory.matrix import MatrixSurrogate, abstain_matrix
from topk_train.theory.optima import is_consistent, is_lk_minimiser, least_expected_loss, minimiser, optimal_report
from topk_train.theory.surrogates import surrogate_loss, surrogate_regret
from topk_train.theory.topk import argmax_link, bayes_risk, regret

if TYPE_CHECKING:
    from topk_train.theory.matrix_loss import MatrixLoss

__all__ = [
    "MatrixLoss",
    "MatrixSurrogate",
    "abstain_matrix",
    "argmax_link",
    "bayes_risk",
    "calibrated_link",
    "discrete_loss",
    "embed",
    "is_consistent",
    "is_lk_minimiser",
    "least_expected_loss",
    "minimiser",
    "optimal_report",
    "regret",
    "reports",
    "surrogate_loss",
    "surrogate_regret",
]


def __getattr__(name: str) -> Any:
    if name != "MatrixLoss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from topk_train.theory.matrix_loss import MatrixLoss  # Lazy: nothing else here needs torch.

    return MatrixLoss
