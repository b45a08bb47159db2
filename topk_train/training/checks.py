"""Checks of a config that need torch but no data, so that a mistake is refused before anything is read."""

from collections.abc import Sequence

import pytorch_lightning as pl
from torch import nn

from topk_train.errors import UserError
from topk_train.training.builders import check_encoder
from topk_train.training.callbacks.best_weights import unknown_monitor
from topk_train.training.config import TrainConfig
from topk_train.training.presets import AUTO, load_preset
from topk_train.training.resolve import check_loss


def check_monitor(config: TrainConfig, callbacks: Sequence[pl.Callback], knows_p: bool) -> None:
    """Refuse a `checkpoint.monitor` that no callback measures. One without `figures` might, so it is trusted."""
    if config.checkpoint.monitor != AUTO and all(hasattr(callback, "figures") for callback in callbacks):
        measured = [name for callback in callbacks for name in callback.figures(config.k, knows_p)]  # type: ignore[attr-defined]
        if config.checkpoint.monitor not in measured:
            raise unknown_monitor(config.checkpoint.monitor, measured)


def check_setup(config: TrainConfig, callbacks: Sequence[pl.Callback], encoder: nn.Module | None) -> None:
    """Raise `UserError` for a part that cannot be built, and for a setting that would have no effect."""
    if config.loss.name != AUTO or config.loss.import_path is not None:
        check_loss(config)
    check_encoder(config)
    check_monitor(config, callbacks, knows_p=True)
    given = [key for key, value in config.model.to_tree().items() if value not in (AUTO, "external")]
    if encoder is not None and given:
        raise UserError(f"model.{given[0]} has no effect on an encoder that is passed in; leave one of them out")
    if encoder is None and config.model.kind == "external" and not (config.model.import_path or config.init_from):
        raise UserError("model.kind=external needs model._target_, or a module passed as the encoder")
    if config.output_dir == AUTO:
        needs_folder = {
            "resume": config.resume is not None,
            "logger": config.logger.to_tree() != load_preset("logger", "csv"),
            "checkpoint.every_n_steps": config.checkpoint.every_n_steps is not None,
        }
        if keys := [key for key, is_set in needs_folder.items() if is_set]:
            raise UserError(f"{keys[0]} needs a folder for the run's files; set output_dir")
