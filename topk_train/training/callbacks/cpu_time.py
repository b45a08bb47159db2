"""Counts the CPU time of training steps, which other work on the machine disturbs far less than their wall time."""

import time
from typing import Any

import pytorch_lightning as pl

CPU_SECONDS = "train/cpu_seconds"


def cpu_seconds(history: list[dict[str, float]]) -> float:
    """The CPU seconds of all steps so far, from a run's history."""
    return max((entry.get(CPU_SECONDS, 0.0) for entry in history), default=0.0)


class CpuTimeCallback(pl.Callback):
    """Adds the total over this process's threads to each validation's figures. A resumed run counts on from there."""

    def figures(self, k: int, knows_p: bool) -> list[str]:
        """The keys that a validation gets from this callback."""
        return [CPU_SECONDS]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.seconds = cpu_seconds(pl_module.history)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.started = time.process_time()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.seconds += time.process_time() - self.started

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            pl_module.results[CPU_SECONDS] = self.seconds
