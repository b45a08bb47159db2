"""The discrete losses that the four surrogates embed: ℓ2, ℓ3, ℓ4 and top-k.

A report is an integer level for each label, with at most k labels above level 0:

    lk  1 on the k labels of the set S
    l2  2 on the high labels H, 1 on the medium labels M, with |H| < k
    l3  j on the part Q_j, with no empty level under the highest
    l4  1 on the set T
"""

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np
from numpy.typing import ArrayLike

from topk_train.errors import UserError
from topk_train.theory.arguments import PAPER_LOSSES, as_scores, check_k, check_name

MEDIUM, HIGH = 1, 2
MAX_REPORT_ENTRIES = 2_000_000
REPORT_RULES = {
    "lk": "1 on exactly k labels and 0 elsewhere",
    "l2": "levels 0, 1 and 2, with at most k labels above 0 and fewer than k at 2",
    "l3": "levels 0, 1, 2, … with none skipped and at most k labels above 0",
    "l4": "1 on at most k labels and 0 elsewhere",
}


def _count(mask: np.ndarray) -> np.ndarray:
    return mask.sum(axis=-1, keepdims=True)


def _as_report(name: str, report: ArrayLike, k: int) -> np.ndarray:
    check_name(name, PAPER_LOSSES)
    levels = as_scores(report, "a report")
    check_k(k, levels.shape[-1])
    size = _count(levels > 0)
    valid = (levels >= 0) & (levels == np.round(levels)) & (size == k if name == "lk" else size <= k)
    if name == "l3":
        valid &= _count(np.diff(np.sort(levels, axis=-1), axis=-1) > 1) == 0
    elif name == "l2":
        valid &= (levels <= HIGH) & (_count(levels == HIGH) < k)
    else:
        valid &= levels <= 1
    if not valid.all():
        raise UserError(f"a report of {name} has {REPORT_RULES[name]}; k is {k}")
    return levels


def embed(name: str, report: ArrayLike, k: int) -> np.ndarray:
    """Return the scores at which the surrogate equals its discrete loss on `report`, shape (..., n).

    >>> embed("l4", [1, 0, 1, 0, 0], k=3)
    array([1.5, 0. , 1.5, 0. , 0. ])
    """
    levels = _as_report(name, report, k)
    if name == "l2":
        high_score = (_count(levels == MEDIUM) + k - 1) / (k - _count(levels == HIGH))
        return np.where(levels == HIGH, high_score, levels)
    if name == "l4":
        return levels * k / (k + 1 - _count(levels > 0))
    return levels.copy()


def discrete_loss(name: str, report: ArrayLike, k: int) -> np.ndarray:
    """The loss of `report` for each true label, shape (..., n). "lk" names the top-k loss.

    >>> discrete_loss("l4", [1, 0, 1, 0, 0], k=3)
    array([0., 2., 0., 2., 2.])
    """
    levels = _as_report(name, report, k)
    missed, size = levels == 0, _count(levels > 0)
    if name == "lk":
        return missed.astype(np.float64)
    if name == "l4":
        return missed * (k + 1) / (k + 1 - size)
    if name == "l2":  # Eq. 6.
        return (levels != HIGH) * (size - 1) / (k - _count(levels == HIGH)) + missed * (k + 1) / k
    top = np.sort(levels, axis=-1)[..., None, -k:]
    when_listed = (np.maximum(top - levels[..., None] + 1, 0).sum(axis=-1) - 1) / k
    # The paper's case j = 0 holds only for reports of exactly k labels; this form holds for all.
    return np.where(missed, 1 + levels.sum(axis=-1, keepdims=True) / k, when_listed)


def _stack_levels(levels: np.ndarray, labels: tuple[int, ...], most: int, depth: int) -> Iterator[np.ndarray]:
    """`levels`, then each way to lift at most `most` of `labels` by one, and so on `depth` times."""
    yield levels
    if depth == 0:
        return
    for size in range(1, most + 1):
        for lifted in combinations(labels, size):
            higher = levels.copy()
            higher[list(lifted)] += 1
            yield from _stack_levels(higher, lifted, size - 1, depth - 1)


def _each_report(name: str, num_labels: int, k: int) -> Iterator[np.ndarray]:
    empty = np.zeros(num_labels, dtype=np.int64)
    if name == "lk":
        for chosen in combinations(range(num_labels), k):
            yield np.bincount(chosen, minlength=num_labels)
        return
    for levels in _stack_levels(empty, tuple(range(num_labels)), k, depth={"l2": 2, "l3": k, "l4": 1}[name]):
        yield levels
        # One high label alone has the scores and the losses of one medium label alone, so it is left out.
        if name == "l2" and levels.max() == MEDIUM and 1 < levels.sum() < k:
            yield levels * HIGH


def reports(name: str, num_labels: int, k: int) -> np.ndarray:
    """Every report of the discrete loss, shape (reports, n).

    >>> reports("l4", num_labels=3, k=1).tolist()
    [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    """
    check_name(name, PAPER_LOSSES)
    check_k(k, num_labels)
    limit = MAX_REPORT_ENTRIES // num_labels
    found = list(islice(_each_report(name, num_labels, k), limit + 1))
    if len(found) > limit:
        raise UserError(
            f"{name} has more than {limit:,} reports for {num_labels} labels and k = {k}, too many to list; "
            "optimal_report and calibrated_link work at any size"
        )
    return np.stack(found)
