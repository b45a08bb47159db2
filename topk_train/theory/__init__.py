"""The analysis of Finocchiaro, Frongillo, Goodwill and Thilagar (ICML 2022), in NumPy. See docs/theory.md."""

from topk_train.theory.discrete import discrete_loss, embed, reports
from topk_train.theory.optima import is_consistent, is_lk_minimiser, least_expected_loss, minimiser, optimal_report
from topk_train.theory.topk import argmax_link, bayes_risk, regret

__all__ = [
    "argmax_link",
    "bayes_risk",
    "discrete_loss",
    "embed",
    "is_consistent",
    "is_lk_minimiser",
    "least_expected_loss",
    "minimiser",
    "optimal_report",
    "regret",
    "reports",
]
