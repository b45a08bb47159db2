"""Decides when to write a checkpoint: after each validation, every so often, and when a signal asks the run to stop."""

import logging
import shlex
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from topk_train.parallel.signals import Preempted, catch_stop_signals
from topk_train.training.callbacks.best_weights import BestWeightsCallback
from topk_train.training.checkpoint import (
    checkpoint_name,
    load_tensors,
    remove_checkpoints,
    save_checkpoint,
)
from topk_train.training.module import TopKModule

log = logging.getLogger(__name__)


class CheckpointCallback(BestWeightsCallback):
    """Keeps the latest and the best weights on disk, with all that resuming needs.

    Args:
        folder: Where the checkpoints go.
        identity: What a run must share with this one to resume from them; see `resume.run_identity`.
        monitor, patience: As for `BestWeightsCallback`.
        every_minutes, every_n_steps: How often to save between validations.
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
        super().__init__(monitor, patience)
        self.folder, self.identity = folder, identity
        self.every_minutes, self.every_n_steps = every_minutes, every_n_steps
        self.signal_number = 0  # Of the stop signal that this process has received, if any.
        self._release_signals: Callable[[], None] = lambda: None

    @property
    def best(self) -> Path:
        """The checkpoint with the best validation."""
        assert self.best_step is not None
        return self.folder / checkpoint_name(self.best_step)

    def restore(self, state: dict[str, Any]) -> None:
        """Take over an earlier run's judgement, unless that was by another figure."""
        if state["monitor"] == self.monitor:
            self.best_step, self.best_value, self.misses = state["best_step"], state["best_value"], state["misses"]

    def save(self, module: TopKModule) -> None:
        """Write a checkpoint, and remove those that are neither the latest nor the best."""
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

    def load_best(self, module: TopKModule) -> None:
        load_tensors(self.best, module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Before this hook and after training there is nothing to save, so a signal may simply end the process.
        def note(number: int) -> None:
            # A second Ctrl-C does not wait. One of several ranks hears each twice, and leaves that to its launcher.
            if number == self.signal_number == signal.SIGINT and pl_module.ranks.size == 1:
                raise KeyboardInterrupt
            self.signal_number = number

        self._saved_at = time.monotonic()
        self._release_signals = catch_stop_signals(note)

    def _wishes(self) -> list[int]:
        """The signal that this rank has received, or 0, and whether its clock says that a checkpoint is due."""
        is_late = self.every_minutes is not None and time.monotonic() - self._saved_at > 60 * self.every_minutes
        return [self.signal_number, is_late]

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if pl_module.ranks.size > 1:  # The ranks agree within the step's own messages, so a signal may wait one step.
            self._shared_wishes = pl_module.tally.share(self._wishes())

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if pl_module.schedule.validates_after(pl_module.step):
            return  # A checkpoint from before this step's validation would resume without it.
        is_alone = pl_module.ranks.size == 1
        signal_number, is_late = self._wishes() if is_alone else map(int, self._shared_wishes.values.max(axis=0))
        is_round = self.every_n_steps is not None and pl_module.step % self.every_n_steps == 0
        if signal_number or is_late or is_round:
            self.save(pl_module)
        self._stop_on(signal_number, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.state.fn == "fit":
            self._stop_on(self._signal_of_any_rank(pl_module), pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release_signals()
        self._stop_on(
            self._signal_of_any_rank(pl_module), pl_module
        )  # A signal may have come after the last checkpoint.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release_signals()

    def _signal_of_any_rank(self, module: TopKModule) -> int:
        return int(module.ranks.max(torch.tensor(self.signal_number, device=module.device)))

    def _stop_on(self, signal_number: int, module: TopKModule) -> None:
        if signal_number:
            name, folder = signal.Signals(signal_number).name, shlex.quote(f"output_dir={self.folder.parent}")
            log.info("%s: saved step %d. To continue, run again with %s resume=auto", name, module.step, folder)
            raise Preempted(signal_number)
