"""Sets a run's figures beside those of always naming the commonest labels."""

import logging
from dataclasses import replace

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.metrics.baseline import BaselineMetrics
from topk_train.training.result import RunResult

log = logging.getLogger(__name__)

ROWS_PER_PASS = 1024
RECOMMENDERS_CUT_OFFS = (10,)  # Recommenders are compared at 10, whatever they show.


def with_baseline(result: RunResult, dataset: Dataset, k: int, *, warn: bool = True) -> RunResult:
    """`result` with figures such as `val/baseline_r@5`. Warns if the model does not beat them."""
    metrics = dict(result.metrics)
    for stage, split in {"val": dataset.val, "test": dataset.test}.items():
        if split is None or len(split.labels.ids) == 0:
            continue
        baseline = BaselineMetrics(k, dataset.label_counts, RECOMMENDERS_CUT_OFFS if dataset.kind == "history" else ())
        for rows in np.array_split(np.arange(len(split)), -(-len(split) // ROWS_PER_PASS)):
            baseline.update(split.labels.take(rows), None if split.excluded is None else split.excluded.take(rows))
        metrics |= {f"{stage}/{name}": value for name, value in baseline.compute().items()}
        # With hardly more labels than are shown, the baseline's recall may be perfect. The first place then decides.
        name = f"r@{k}" if metrics[f"{stage}/baseline_r@{k}"] < 1 else "p@1"
        reached, to_beat = metrics.get(f"{stage}/{name}"), metrics[f"{stage}/baseline_{name}"]
        if warn and reached is not None and reached <= to_beat < 1:
            log.warning(
                "The model does not beat always naming the commonest labels: %s/%s is %.4f, and theirs is %.4f. "
                "Check that the inputs say something about the labels, or train on more rows or for longer.",
                *(stage, name, reached, to_beat),
            )
    return replace(result, metrics=metrics)
