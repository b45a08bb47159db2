"""Regret against the true label distribution, on data that knows it."""

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.theory import least_expected_loss
from topk_train.training.callbacks.evaluation import EvaluationCallback, sum_over_ranks
from topk_train.training.datamodule import Batch, truth_tensors
from topk_train.training.module import Ranking, TopKModule

NAMES = ("regret", "bayes_risk", "surrogate_regret")


class RegretCallback(EvaluationCallback):
    """`regret` is the probability lost by not showing the k likeliest labels, and `bayes_risk` the error of those.

    `surrogate_regret` is the expected loss less its least possible value.
    """

    def figures(self, k: int, knows_p: bool) -> list[str]:
        """The keys that a validation gets from this callback."""
        return [f"val/{name}" for name in NAMES] if knows_p else []

    def start(self, module: TopKModule, dataset: Dataset, stage: str) -> None:
        self.sums = np.zeros(4)

    def add(self, module: TopKModule, batch: Batch, ranking: Ranking) -> None:
        if batch.split.p is None:
            return
        truth = truth_tensors(batch.split.p.take(module.head_rows(batch)), module.device)
        truth = truth._replace(weights=truth.weights / truth.weights.sum(dim=1, keepdim=True))
        losses = module.head.exact_loss(module.surrogate, module.for_head(ranking.hidden, batch), truth)
        if not len(ranking.rows):
            return
        ids, p = (module.own_part(part, batch).cpu().numpy() for part in truth)
        shown = (p * (ids[:, :, None] == ranking.ids[:, None, : module.k]).any(axis=2)).sum()
        best = np.sort(p, axis=1)[:, -module.k :].sum()
        options = {
            key: value for key in ("smoothing", "rank_weights") if (value := getattr(module.surrogate, key, None))
        }
        least = least_expected_loss(module.surrogate.name, np.pad(p, ((0, 0), (0, module.k + 1))), module.k, **options)
        self.sums += [len(p), best - shown, len(p) - best, float(module.own_part(losses, batch).sum()) - least.sum()]

    def finish(self, module: TopKModule) -> dict[str, float]:
        rows, *totals = sum_over_ranks(self.sums, module).tolist()
        return {name: max(0.0, total / rows) for name, total in zip(NAMES, totals, strict=True)} if rows else {}
