"""One progress bar for the whole run, on standard error."""

import logging
import sys
from typing import Any

import pytorch_lightning as pl
from tqdm import tqdm

log = logging.getLogger(__name__)


class ProgressCallback(pl.Callback):
    """The bar shows on a terminal and in a notebook; a log file gets the line that follows each validation."""

    def __init__(self, show_bar: bool = True) -> None:
        self.show_bar = show_bar
        self.bar: tqdm | None = None
        self.figures = ""  # Of the latest validation.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        in_notebook = "ipykernel" in sys.modules
        is_shown = self.show_bar and trainer.is_global_zero and (in_notebook or sys.stderr.isatty())
        steps = {"total": pl_module.schedule.total_steps, "initial": pl_module.step, "unit": "step"}
        self.bar = tqdm(desc="Training", disable=not is_shown, leave=in_notebook, **steps)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.bar is not None and not self.bar.disable:
            self.bar.set_postfix_str(f"loss {pl_module.loss:.3f}  {self.figures}", refresh=False)
            self.bar.update()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.bar is None:
            return
        module, schedule = pl_module, pl_module.schedule
        names = dict.fromkeys(["val/p@1", f"val/r@{module.k}", "val/regret"])
        self.figures = "  ".join(f"{name} {module.results[name]:.4f}" for name in names if name in module.results)
        epoch, epochs = module.step / schedule.steps_per_epoch, schedule.total_steps / schedule.steps_per_epoch
        self.bar.set_postfix_str(self.figures, refresh=False)
        if log.isEnabledFor(logging.INFO):
            self.bar.clear()
        log.info("Epoch %.3g of %.3g  step %d  %s  %.1f s", epoch, epochs, module.step, self.figures, module.seconds)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
