"""The loggers that `conf/logger` selects. Each is made on rank 0 alone."""

from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger


def csv_loggers(output_dir: Path, config: dict[str, Any], is_resumed: bool) -> list[Logger]:
    """Writes `metrics.csv` in the run's folder."""
    return [CSVLogger(output_dir, name="", version="", flush_logs_every_n_steps=10**9)]


def finish_loggers(loggers: list[Logger], metrics: dict[str, float], step: int) -> None:
    for logger in loggers:
        logger.log_metrics(metrics, step)
        logger.finalize("success")
