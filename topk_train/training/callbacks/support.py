"""Logs the training loss, the size of the gradient's support, and the head's own figures."""

from typing import Any

import pytorch_lightning as pl


class SupportCallback(pl.Callback):
    """`train/support` is the number of labels that a row's gradient pushes down, on average over the logged batch."""

    def __init__(self, every_n_steps: int = 50) -> None:
        self.every_n_steps = every_n_steps
        self.losses: list[float] = []

    def _logs_after(self, module: Any, step: int) -> bool:
        return step % self.every_n_steps == 0 or module.schedule.validates_after(step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        pl_module.measures_support = pl_module.surrogate.is_sparse and self._logs_after(pl_module, pl_module.step + 1)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        module = pl_module
        self.losses.append(module.loss)
        if not self._logs_after(module, module.step):
            return
        figures = {
            "train/loss": sum(self.losses) / len(self.losses),
            "train/lr_factor": module.optimizer.rate_factor,
            **module.head.statistics(),
        }
        if module.measures_support:
            figures["train/support"] = module.support
        self.losses = []
        module.record(figures)
