"""Top-k error, precision, recall, nDCG and PSP."""

from collections.abc import Sequence

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.metrics import RankingMetrics, propensity_weights
from topk_train.training.callbacks.evaluation import EvaluationCallback, sum_over_ranks
from topk_train.training.datamodule import Batch
from topk_train.training.module import Ranking, TopKModule


class RankingCallback(EvaluationCallback):
    """Measures at each of `ks`, and at the run's own k. The propensity constants are those of `propensity_weights`."""

    def __init__(
        self, ks: Sequence[int] = (1, 3, 5, 10), propensity_a: float = 0.55, propensity_b: float = 1.5
    ) -> None:
        if not (isinstance(ks, Sequence) and all(type(k) is int and k >= 1 for k in ks)):
            raise UserError(f"callbacks.ranking.ks must list whole numbers of at least 1, as in [1,3,5]; got {ks!r}")
        self.ks, self.propensity = list(ks), (propensity_a, propensity_b)
        propensity_weights(np.zeros(0), 1, *self.propensity)  # It refuses bad constants.

    def figures(self, k: int, knows_p: bool) -> list[str]:
        """The keys that a validation gets from this callback."""
        names = ("top{}_error", "p@{}", "r@{}", "ndcg@{}", "psp@{}")
        return [f"val/{name.format(cut_off)}" for cut_off in sorted({*self.ks, k}) for name in names]

    def start(self, module: TopKModule, dataset: Dataset, stage: str) -> None:
        weights = propensity_weights(dataset.label_counts, dataset.train_rows, *self.propensity)
        self.metrics = RankingMetrics([*self.ks, module.k], weights)

    def add(self, module: TopKModule, batch: Batch, ranking: Ranking) -> None:
        self.metrics.update(ranking.ids, batch.split.labels.take(ranking.rows))

    def finish(self, module: TopKModule) -> dict[str, float]:
        self.metrics.sums = sum_over_ranks(self.metrics.sums, module)
        return self.metrics.compute()
