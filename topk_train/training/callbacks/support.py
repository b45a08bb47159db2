"""Logs the training loss, the size of the gradient's support, and the head's own figures."""

from typing import Any

import pytorch_lightning as pl
import torch


class SupportCallback(pl.Callback):
    """`train/support` is the number of labels that a row's gradient pushes down, on average over the logged batch."""

    def __init__(self, every_n_steps: int = 50) -> None:
        self.every_n_steps = every_n_steps
        self.losses: list[float] = []

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        module = pl_module
        self.losses.append(module.loss)
        if module.step % self.every_n_steps and not module.schedule.validates_after(module.step):
            return
        figures = {
            "train/loss": sum(self.losses) / len(self.losses),
            "train/lr_factor": module.optimizer.rate_factor,
            **module.head.statistics(),
        }
        if module.surrogate.is_sparse:
            total = module.ranks.sum(module.outcome.support().sum(dtype=torch.float64))
            figures["train/support"] = float(total) / len(batch[-1].rows)
        self.losses = []
        module.record(figures)
