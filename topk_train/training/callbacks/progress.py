"""One progress bar for the whole run, on standard error."""

import logging
from typing import Any

import pytorch_lightning as pl
from tqdm import tqdm

log = logging.getLogger(__name__)


class ProgressCallback(pl.Callback):
    """The bar shows on a terminal only; a log file gets the line that follows each validation."""

    def __init__(self, show_bar: bool = True) -> None:
        self.show_bar = show_bar
        self.bar: tqdm | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        hidden = None if self.show_bar and trainer.is_global_zero else True
        total = pl_module.schedule.total_steps
        self.bar = tqdm(desc="Training", total=total, initial=pl_module.step, unit="step", disable=hidden, leave=False)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.bar is not None and not self.bar.disable:
            self.bar.set_postfix_str(f"loss {pl_module.loss:.3f}", refresh=False)
            self.bar.update()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.bar is None:
            return
        module, schedule = pl_module, pl_module.schedule
        names = dict.fromkeys(["val/p@1", f"val/r@{module.k}", "val/regret"])
        figures = "  ".join(f"{name} {module.results[name]:.4f}" for name in names if name in module.results)
        epoch, epochs = module.step / schedule.steps_per_epoch, schedule.total_steps / schedule.steps_per_epoch
        self.bar.clear()
        log.info("Epoch %.3g of %.3g  step %d  %s  %.1f s", epoch, epochs, module.step, figures, module.seconds)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
