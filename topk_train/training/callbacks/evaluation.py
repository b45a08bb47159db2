"""The base of callbacks that measure rankings, on validation and test rows alike."""

from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from topk_train.data.dataset import Dataset
from topk_train.training.datamodule import Batch
from topk_train.training.module import Ranking, TopKModule


def sum_over_ranks(sums: np.ndarray, module: TopKModule) -> np.ndarray:
    """Add up an array of sums over all ranks of the job."""
    return module.ranks.sum(torch.from_numpy(sums).to(module.device)).cpu().numpy()


class EvaluationCallback(pl.Callback):
    """Measures rankings through `start`, `add` and `finish`. Subclass it to add a metric.

    Every rank calls every method, even with no rows of its own, so they may use collectives. A subclass may also list
    its keys in a method `figures(k, knows_p)`, so that `checkpoint.monitor` can be checked before training.
    """

    def start(self, module: TopKModule, dataset: Dataset, stage: str) -> None:
        """Begin an evaluation of `dataset`'s split `stage`, which is "val" or "test"."""

    def add(self, module: TopKModule, batch: Batch, ranking: Ranking) -> None:
        """Take in this rank's rankings of one batch."""
        pass

    def finish(self, module: TopKModule) -> dict[str, float]:
        """The figures, without the stage's prefix; the same on all ranks."""
        return {}

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self.stage = "test" if trainer.testing else "val"
        self.start(pl_module, trainer.datamodule.dataset, self.stage)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.add(pl_module, batch, outputs["ranking"])

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module.results |= {f"{self.stage}/{name}": value for name, value in self.finish(pl_module).items()}

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
