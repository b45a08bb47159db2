"""`python -m topk_train`: trains, tests and saves a model."""

import os
from datetime import datetime

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from topk_train.cli.fast_imports import import_lightning
from topk_train.cli.summary import summary


def run(config: DictConfig) -> None:
    if config.output_dir == "auto":
        config.output_dir = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    import_lightning()
    from topk_train.cli.fitting import train

    result = train(config, HydraConfig.get().overrides.task)
    if os.environ.get("RANK", "0") == "0":
        print(summary(config, result.metrics))
