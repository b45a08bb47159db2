"""Decides when to save, which checkpoint is the best, and when to stop."""

import logging
import shlex
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from topk_train.errors import UserError
from topk_train.parallel.signals import Preempted, catch_stop_signals
from topk_train.training.checkpoint import checkpoint_name, remove_checkpoints, save_checkpoint
from topk_train.training.module import TopKModule

log = logging.getLogger(__name__)

LOWER_IS_BETTER = ("error", "regret", "risk", "latency_ms")


class CheckpointCallback(pl.Callback):
    """Saves after each validation, every so many minutes or steps, and on a signal; keeps the latest and the best.

    Stops early after `patience` validations without a new best `monitor`. A tie goes to the later checkpoint.
    """

    def __init__(
        self,
        folder: Path,
        identity: dict[str, Any],
        monitor: str,
        patience: int | None = None,
        every_minutes: float | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        self.folder, self.identity, self.monitor, self.patience = folder, identity, monitor, patience
        self.every_minutes, self.every_n_steps = every_minutes, every_n_steps
        self.best_step: int | None = None
        self.best_value: float | None = None
        self.misses = 0
        self.signal_number = 0
        self._release_signals: Callable[[], None] = lambda: None

    @property
    def best(self) -> Path:
        assert self.best_step is not None
        return self.folder / checkpoint_name(self.best_step)

    @property
    def has_stalled(self) -> bool:
        return self.patience is not None and self.misses >= self.patience

    def restore(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            self.best_step, self.best_value, self.misses = state["best_step"], state["best_value"], state["misses"]

    def save(self, module: TopKModule) -> None:
        scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        state = {
            "identity": self.identity,
            "step": module.step,
            "seconds": module.seconds,
            "step_seconds": module.step_seconds,
            "history": module.history,
            "loss_scaler": None if scaler is None else scaler.state_dict(),
            "selection": {name: getattr(self, name) for name in ("monitor", "best_step", "best_value", "misses")},
        }
        latest = self.folder / checkpoint_name(module.step)
        save_checkpoint(latest, module, state)
        self._saved_at = time.monotonic()
        if module.ranks.rank == 0:
            remove_checkpoints(self.folder, keep=[latest] if self.best_step is None else [latest, self.best])
            for logger in module.loggers:
                logger.save()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Before this hook and after training there is nothing to save, so a signal may simply end the process.
        def note(number: int) -> None:
            # A second Ctrl-C does not wait. One of several ranks hears each twice, and leaves that to its launcher.
            if number == self.signal_number == signal.SIGINT and pl_module.ranks.size == 1:
                raise KeyboardInterrupt
            self.signal_number = number

        self._saved_at = time.monotonic()
        self._release_signals = catch_stop_signals(note)

    def _agree(self, module: TopKModule, is_due: bool) -> tuple[int, bool]:
        """The signal that any rank has received, and whether any wants to save."""
        if module.ranks.size == 1:
            return self.signal_number, is_due
        number, due = module.ranks.max(torch.tensor([self.signal_number, is_due], device=module.device)).tolist()
        return number, bool(due)

    def _stop(self, module: TopKModule, number: int) -> None:
        name, folder = signal.Signals(number).name, shlex.quote(f"output_dir={self.folder.parent}")
        log.info("%s: saved step %d. To continue, run again with %s resume=auto", name, module.step, folder)
        raise Preempted(number)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if pl_module.step == pl_module.schedule.next_validation(pl_module.step - 1):
            return  # A checkpoint from before this step's validation would resume without it.
        is_late = self.every_minutes is not None and time.monotonic() - self._saved_at > 60 * self.every_minutes
        is_round = self.every_n_steps is not None and pl_module.step % self.every_n_steps == 0
        number, is_due = self._agree(pl_module, is_late or is_round)
        if number or is_due:
            self.save(pl_module)
        if number:
            self._stop(pl_module, number)

    def _select(self, module: TopKModule) -> None:
        if self.monitor not in module.results:
            raise UserError(
                f"checkpoint.monitor={self.monitor} is not measured; choose from {', '.join(module.results)}"
            )
        value, sign = module.results[self.monitor], -1 if self.monitor.endswith(LOWER_IS_BETTER) else 1
        # Sums differ in their last bits with the number of ranks, which must not decide anything.
        gain = 1.0 if self.best_value is None else round(sign * (value - self.best_value), 12)
        self.misses = 0 if gain > 0 else self.misses + 1
        if gain >= 0:
            self.best_step, self.best_value = module.step, value

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            return
        self._select(pl_module)
        self.save(pl_module)
        if number := self._agree(pl_module, False)[0]:
            self._stop(pl_module, number)
        if self.has_stalled and pl_module.step < pl_module.schedule.total_steps:
            log.info("Stopping early: %s has not improved in %d validations.", self.monitor, self.misses)
        trainer.should_stop = self.has_stalled or pl_module.step >= pl_module.schedule.total_steps

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release_signals()
        if number := self._agree(pl_module, False)[0]:  # It came after the last checkpoint.
            self._stop(pl_module, number)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release_signals()
