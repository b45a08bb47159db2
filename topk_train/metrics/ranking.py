"""Top-k error, precision, recall, nDCG and propensity-scored precision."""

import math
from collections.abc import Iterable

import numpy as np

from topk_train.errors import UserError
from topk_train.metrics.hits import find_hits
from topk_train.ragged import Ragged

ROW_COUNTS = 2  # `sums` starts with the counts of all rows and of the unlabelled ones.
SUMS_PER_K = 6  # Each k then has errors, precision, recall, nDCG, and the propensity gained and attainable.


def propensity_weights(label_counts: np.ndarray, train_rows: int, a: float = 0.55, b: float = 1.5) -> np.ndarray:
    """Compute each label's inverse propensity, a weight that is larger for rarer labels.

    The formula is 1 + (ln N − 1)·((b + 1)/(count + b))^a, from Jain, Prabhu and Varma (KDD 2016).

    Args:
        label_counts: Each label's number of training rows, shape (labels,).
        train_rows: N, the number of training rows.
        a, b: The formula's constants.

    >>> propensity_weights(np.array([10]), 1000).round(4).tolist()
    [3.5521]
    """
    if not (0 <= a < math.inf and 0 < b < math.inf):
        raise UserError(f"the propensity constants need a >= 0 and b > 0, got a={a} and b={b}")
    scale = max(math.log(max(train_rows, 1)) - 1, 0)  # Under three rows the formula would give negative weights.
    return 1 + scale * ((b + 1) / (np.asarray(label_counts, np.float64) + b)) ** a


class RankingMetrics:
    """Accumulates top-k error, precision, recall, nDCG and propensity-scored precision, at several k.

    A row without labels counts as an error, and as 0 elsewhere. A ranking shorter than k misses in the places that it
    lacks. A true id past the end of `propensity_weights` is a label that the model cannot know: a miss of weight 0.
    To combine ranks, add up their `sums` and assign the total back.

    Args:
        ks: The cut-offs.
        propensity_weights: Each label's weight in `psp@k`, shape (labels,).

    >>> metrics = RankingMetrics(ks=[1, 2], propensity_weights=np.ones(3))
    >>> metrics.update(np.array([[2, 0], [1, 2]]), Ragged.from_lists([[0], [1]]))
    >>> metrics.compute()["p@1"], metrics.compute()["r@2"]
    (0.5, 1.0)
    """

    def __init__(self, ks: Iterable[int], propensity_weights: np.ndarray) -> None:
        self.ks = sorted({int(k) for k in ks})
        if not self.ks or self.ks[0] < 1:
            raise UserError(f"metrics need at least one k, each 1 or more, got {self.ks}")
        self.propensity_weights = np.asarray(propensity_weights)
        self.sums = np.zeros(ROW_COUNTS + SUMS_PER_K * len(self.ks))

    def update(self, top_ids: np.ndarray, truth: Ragged) -> None:
        """Add a batch. `top_ids` has shape (rows, width), best first, with -1 for no label."""
        top_ids = np.asarray(top_ids)[:, : self.ks[-1]]
        hits, num_true = find_hits(top_ids, truth), truth.lengths
        gains = np.where(hits, self._weights_of(top_ids), 0)
        true_weights, ideal_positions = self._best_ranking(truth)
        discounts = 1 / np.log2(np.arange(max(hits.shape[1], num_true.max(initial=1))) + 2)
        ideal_dcg = np.cumsum(discounts)

        sums = [len(truth), np.count_nonzero(num_true == 0)]
        for k in self.ks:
            shown = hits[:, :k]
            found = shown.sum(axis=1)
            dcg = shown @ discounts[: shown.shape[1]]
            sums += [
                np.count_nonzero(found == 0),
                found.sum() / k,
                (found / np.maximum(num_true, 1)).sum(),
                (dcg / ideal_dcg[np.clip(num_true, 1, k) - 1]).sum(),
                gains[:, :k].sum(),
                true_weights[ideal_positions < k].sum(),
            ]
        self.sums = self.sums + np.array(sums, np.float64)

    def compute(self) -> dict[str, float]:
        """Return `top{k}_error`, `p@k`, `r@k`, `ndcg@k` and `psp@k` for each k, and the counts of rows."""
        rows, unlabelled_rows = map(round, self.sums[:ROW_COUNTS].tolist())
        if rows == 0:
            raise UserError("there are no rows to compute metrics on")
        results: dict[str, float] = {}
        for k, sums in zip(self.ks, self.sums[ROW_COUNTS:].reshape(-1, SUMS_PER_K).tolist(), strict=True):
            errors, precision, recall, ndcg, gained, attainable = sums
            results[f"top{k}_error"] = errors / rows
            results[f"p@{k}"] = precision / rows
            results[f"r@{k}"] = recall / rows
            results[f"ndcg@{k}"] = ndcg / rows
            # As in published tables, this is a ratio of sums and not a mean of each row's ratio.
            results[f"psp@{k}"] = gained / attainable if attainable else 0.0
        return {**results, "rows": rows, "unlabelled_rows": unlabelled_rows}

    def _weights_of(self, ids: np.ndarray) -> np.ndarray:
        weights = self.propensity_weights
        return np.where(ids < len(weights), weights.take(ids, mode="clip"), 0).astype(np.float64)

    def _best_ranking(self, truth: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """Return the true labels' weights, heaviest first within each row, and their positions in that row."""
        rows = np.repeat(np.arange(len(truth)), truth.lengths)
        weights = self._weights_of(truth.ids)
        return weights[np.lexsort((-weights, rows))], np.arange(len(rows)) - truth.offsets[rows]
