"""The metrics of always naming the commonest labels, which any model should beat."""

from collections.abc import Sequence

import numpy as np

from topk_train.metrics.hits import drop_pairs
from topk_train.metrics.ranking import RankingMetrics
from topk_train.ragged import Ragged


class BaselineMetrics:
    """Error, precision, recall and nDCG at 1 and at k, for a ranking by training rows that ignores the input.

    Args:
        k: How many labels are shown.
        label_counts: Each label's training rows, shape (labels,).
        ks: Further cut-offs.

    Example:
        >>> baseline = BaselineMetrics(2, np.array([1, 9, 5]))
        >>> baseline.update(Ragged.from_lists([[1], [2]]))
        >>> figures = baseline.compute()
        >>> figures["baseline_p@1"], figures["baseline_r@2"]
        (0.5, 1.0)
    """

    def __init__(self, k: int, label_counts: np.ndarray, ks: Sequence[int] = ()) -> None:
        self._commonest = np.argsort(-label_counts, kind="stable")
        self._ranking = RankingMetrics([1, k, *ks], np.ones(len(label_counts)))

    def update(self, truth: Ragged, excluded: Ragged | None = None) -> None:
        """Add rows, given their true labels and any labels that must not be ranked for each."""
        depth = self._ranking.ks[-1]
        commonest = self._commonest[: depth + (0 if excluded is None else int(excluded.lengths.max(initial=0)))]
        top_ids = np.broadcast_to(commonest, (len(truth), len(commonest)))
        self._ranking.update(top_ids if excluded is None else drop_pairs(top_ids, excluded)[:, :depth], truth)

    def compute(self) -> dict[str, float]:
        """The figures so far, under the keys of `RankingMetrics` with `baseline_` before them."""
        figures = self._ranking.compute().items()
        return {f"baseline_{name}": value for name, value in figures if name.startswith(("top", "p@", "r@", "ndcg@"))}
