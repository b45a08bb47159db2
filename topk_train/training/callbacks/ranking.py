"""Top-k error, precision, recall, nDCG and PSP."""

from collections.abc import Sequence

from topk_train.data.dataset import Dataset
from topk_train.metrics import RankingMetrics, propensity_weights
from topk_train.training.callbacks.evaluation import EvaluationCallback, sum_over_ranks
from topk_train.training.datamodule import Batch
from topk_train.training.module import Ranking, TopKModule


class RankingCallback(EvaluationCallback):
    """Measures at each of `ks`, and at the run's own k."""

    def __init__(
        self, ks: Sequence[int] = (1, 3, 5, 10), propensity_a: float = 0.55, propensity_b: float = 1.5
    ) -> None:
        self.ks, self.propensity = list(ks), (propensity_a, propensity_b)

    def start(self, module: TopKModule, dataset: Dataset, stage: str) -> None:
        weights = propensity_weights(dataset.label_counts, len(dataset.train), *self.propensity)
        self.metrics = RankingMetrics([*self.ks, module.k], weights)

    def add(self, module: TopKModule, batch: Batch, ranking: Ranking) -> None:
        self.metrics.update(ranking.ids, batch.split.labels.take(ranking.rows))

    def finish(self, module: TopKModule) -> dict[str, float]:
        self.metrics.sums = sum_over_ranks(self.metrics.sums, module)
        return self.metrics.compute()
