"""The loggers that `conf/logger` selects. Each is made on rank 0 alone."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_fabric.loggers import CSVLogger
from pytorch_lightning.loggers import Logger

from topk_train.data.dataset import Dataset
from topk_train.training.result import RunResult

log = logging.getLogger(__name__)


class Publisher(ABC):
    """A logger that also wants the finished run. `finalize` will not do: Lightning calls it after every stage."""

    @abstractmethod
    def publish(self, result: RunResult, dataset: Dataset) -> None:
        """Called once, when the run's folder is complete."""


class MetricsFile(CSVLogger, Logger):
    """Fabric's CSV logger. The Trainer's own would also write over any `hparams.yaml` in the folder."""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The settings are in `config.yaml`."""

    def save(self) -> None:
        # Lightning also saves after an error, which a second one must not hide. Checkpoints hold the same figures.
        try:
            super().save()
        except OSError as error:
            log.warning("Cannot write metrics.csv: %s.", error.strerror)


def csv_loggers(output_dir: Path, config: dict[str, Any], is_resumed: bool) -> list[Logger]:
    """Writes `metrics.csv` in the run's folder."""
    return [MetricsFile(output_dir, name="", version="", flush_logs_every_n_steps=10**9)]


def replay_history(history: list[dict[str, float]], loggers: Sequence[Logger]) -> None:
    """Log a checkpoint's history again to the CSV loggers, which start their file anew. wandb continues by itself."""
    for logger in loggers:
        if isinstance(logger, CSVLogger):
            for entry in history:
                logger.log_metrics({key: value for key, value in entry.items() if key != "step"}, int(entry["step"]))


def finish_loggers(loggers: list[Logger], result: RunResult, dataset: Dataset) -> None:
    """Log the final figures, and close the loggers."""
    for logger in loggers:
        logger.log_metrics(result.metrics, int(result.metrics["train/steps"]))
        logger.finalize("success")
        if isinstance(logger, Publisher):
            logger.publish(result, dataset)
