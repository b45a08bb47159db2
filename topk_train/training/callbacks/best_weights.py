"""Decides which weights are the best, and when to stop."""

import logging
from collections.abc import Iterable
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from topk_train.errors import UserError
from topk_train.training.module import TopKModule

log = logging.getLogger(__name__)

LOWER_IS_BETTER = ("error", "regret", "risk", "latency_ms")


def unknown_monitor(monitor: str, measured: Iterable[str]) -> UserError:
    """The error for a `checkpoint.monitor` that is not among the figures of a validation."""
    return UserError(f"checkpoint.monitor={monitor} is not measured; choose from {', '.join(measured)}")


class BestWeightsCallback(pl.Callback):
    """Keeps a copy in memory of the weights with the best validation. A tie goes to the later ones.

    Args:
        monitor: The figure to judge by, such as "val/r@5". Errors and regrets are minimised.
        patience: Stop after so many validations in a row without a new best; None never stops early.
    """

    def __init__(self, monitor: str, patience: int | None = None) -> None:
        self.monitor, self.patience = monitor, patience
        self.best_step: int | None = None
        self.best_value: float | None = None
        self.misses = 0  # The validations since the last new best.
        self._weights: dict[str, Tensor] = {}

    @property
    def has_stalled(self) -> bool:
        return self.patience is not None and self.misses >= self.patience

    def save(self, module: TopKModule) -> None:
        """Keep what `load_best` will need. The weights of the last step need no copy."""
        if self.best_step == module.step:
            self._weights = {}
            if module.step < module.schedule.total_steps:
                self._weights = {name: item.to("cpu", copy=True) for name, item in module.state_dict().items()}

    def load_best(self, module: TopKModule) -> None:
        """Put the best weights back into `module`."""
        module.load_state_dict(self._weights)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            return
        self._judge(pl_module)
        self.save(pl_module)
        is_finished = pl_module.step >= pl_module.schedule.total_steps
        if self.has_stalled and not is_finished:
            log.info("Stopping early: %s has not improved in %d validations.", self.monitor, self.misses)
        trainer.should_stop = self.has_stalled or is_finished

    def _judge(self, module: TopKModule) -> None:
        if self.monitor not in module.results:
            raise unknown_monitor(self.monitor, module.results)
        value, sign = module.results[self.monitor], -1 if self.monitor.endswith(LOWER_IS_BETTER) else 1
        # Sums differ in their last bits with the number of ranks, which must not decide anything.
        gain = 1.0 if self.best_value is None else round(sign * (value - self.best_value), 12)
        self.misses = 0 if gain > 0 else self.misses + 1
        if gain >= 0:
            self.best_step, self.best_value = module.step, value
