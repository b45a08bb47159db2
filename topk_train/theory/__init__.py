"""The analysis of Finocchiaro, Frongillo, Goodwill and Thilagar (ICML 2022), in NumPy. See docs/theory.md."""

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
